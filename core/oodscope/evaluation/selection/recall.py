"""The recall to expect on an unseen class, and its prediction interval, from the recalls on held-out classes."""

import math
from dataclasses import dataclass

import numpy as np

from oodscope.evaluation.selection.trials import Trials

# The interval is built on the scale arcsin(sqrt(recall)), where a proportion's variance does not depend on its value.
# A few classes say little about the spread between classes, so their variance is pooled with this prior.
_PRIOR_CLASS_STD = 0.25
_PRIOR_CLASS_COUNT = 2
_INTERVAL_Z = 1.645  # a nominal coverage of 90%
_THRESHOLD_SAMPLE_COUNT = 32


@dataclass(frozen=True)
class RecallEstimate:
    """The expected recall on one unseen class, and the bounds of a prediction interval for it."""

    recall: float
    low: float
    high: float


def count_flagged_ranks(false_alarm_rate: float, id_count: int) -> int:
    """Return how many of the possible conformal p-values from `id_count` ID images are at most `false_alarm_rate`."""
    return math.floor(false_alarm_rate * (id_count + 1) + 1e-9)


def estimate_recall(trials: Trials, false_alarm_rate: float, id_count: int) -> RecallEstimate:
    """Estimate the recall at `false_alarm_rate` of a threshold that is calibrated on `id_count` ID images."""
    from scipy.special import betaincinv

    threshold_rank = count_flagged_ranks(false_alarm_rate, id_count)
    if not threshold_rank:
        return RecallEstimate(0, 0, 0)
    # The threshold is an order statistic of the ID scores, so its actual false positive rate has a beta distribution.
    levels = (np.arange(_THRESHOLD_SAMPLE_COUNT) + 0.5) / _THRESHOLD_SAMPLE_COUNT
    recalls = trials.compute_recalls(betaincinv(threshold_rank, max(id_count + 1 - threshold_rank, 1), levels))
    class_count = recalls.shape[1]

    class_angles = np.arcsin(np.sqrt(recalls.mean(axis=0)))
    squared_deviations = class_count * class_angles.var() + _PRIOR_CLASS_COUNT * _PRIOR_CLASS_STD**2
    class_variance = squared_deviations / (class_count - 1 + _PRIOR_CLASS_COUNT)
    threshold_variance = np.arcsin(np.sqrt(recalls.mean(axis=1))).var()
    margin = _INTERVAL_Z * math.sqrt(class_variance * (1 + 1 / class_count) + threshold_variance)

    center = math.asin(math.sqrt(recalls.mean()))
    angles = np.clip([center, center - margin, center + margin], 0, math.pi / 2)
    return RecallEstimate(*np.square(np.sin(angles)).tolist())
