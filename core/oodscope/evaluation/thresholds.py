"""ROC and precision-recall curves, score histograms, and the confusion matrix at a threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.detectors import Detector
from oodscope.detectors.introspection import is_transductive
from oodscope.experiment import Pool
from oodscope.numerics.validation import check_fraction, validate_scores
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array

CURVE_POINT_COUNT = 400
HISTOGRAM_BIN_COUNT = 60
_HISTOGRAM_LOW_QUANTILE = 0.002
_HISTOGRAM_HIGH_QUANTILE = 0.998
# Positive scores get logarithmic bins if the high quantile exceeds the median by more than this factor.
_MAX_LINEAR_SCALE_RATIO = 20


def curves(pool: Pool, detectors: Sequence[str | Detector]) -> pd.DataFrame:
    """Compute points on the ROC and precision-recall curves, with OOD as the positive class.

    Args:
        pool: The pool of an OOD set.
        detectors: At least one detector or label.

    Returns:
        About 400 rows per `detector` at most, with `fpr`, `tpr` (the recall), `precision`, `uses_pool` (whether the
        detector is transductive) and `chance` (the precision of a random detector).

    Raises:
        InvalidInputError: If `detectors` is empty, if `pool` holds an audit set,
            or if a detector is unknown or not supported by the model.
    """
    if not detectors:
        raise InvalidInputError("detectors is empty. Give at least one detector label or object.")
    frames = [_sample_curve(pool, detector) for detector in detectors]
    return pd.concat(frames, ignore_index=True).assign(chance=len(pool.target_set) / len(pool))


def _sample_curve(pool: Pool, detector: str | Detector) -> pd.DataFrame:
    """Return points that are evenly spaced along the ROC curve of `detector`, at about screen resolution."""
    curve = pool.compute_curve(detector)
    path_lengths = curve.fpr + curve.tpr
    spaced_indices = np.searchsorted(path_lengths, np.linspace(0, 2, CURVE_POINT_COUNT))
    point_indices = np.unique(np.r_[1, spaced_indices])
    # Precision is undefined at the first point, where no image is flagged.
    precision = np.r_[curve.precision[1], curve.precision[1:]]
    return pd.DataFrame(
        {
            "detector": detector if isinstance(detector, str) else detector.label,
            "fpr": curve.fpr[point_indices],
            "tpr": curve.tpr[point_indices],
            "precision": precision[point_indices],
            "uses_pool": is_transductive(pool.run.get_detector(detector)),
        }
    )


def histogram(pool: Pool, detector: str | Detector | None) -> pd.DataFrame:
    """Compute the score histograms of a pool's two sets, with 60 shared bins.

    The bins span the 0.2% to 99.8% quantiles, and the first and last bins also count the scores beyond them.

    Args:
        pool: The pool of an OOD set or an audit set.
        detector: A detector or its label, or None for the default detector.

    Returns:
        One row per `set` and bin, with the bin's edges `low` and `high`, and the fraction of the set in it (`share`).
        `logarithmic` is true if the scores span orders of magnitude, so that the edges are spaced logarithmically.

    Raises:
        InvalidInputError: If `detector` is unknown, or the model does not support it.
    """
    scores = pool.scores(detector)
    low, median, high = np.quantile(scores, [_HISTOGRAM_LOW_QUANTILE, 0.5, _HISTOGRAM_HIGH_QUANTILE])
    is_logarithmic = bool(low > 0 and high > _MAX_LINEAR_SCALE_RATIO * median)
    last_edge = high if high > low else low + 1
    compute_edges = np.geomspace if is_logarithmic else np.linspace
    edges = compute_edges(low, last_edge, HISTOGRAM_BIN_COUNT + 1)
    clipped_scores = scores.clip(edges[0], edges[-1])
    frames = []
    for set_name, set_scores in zip(("id", pool.name), pool.split(clipped_scores), strict=True):
        counts, _ = np.histogram(set_scores, edges)
        fractions = counts / len(set_scores)
        frames.append(pd.DataFrame({"set": set_name, "low": edges[:-1], "high": edges[1:], "share": fractions}))
    return pd.concat(frames, ignore_index=True).assign(logarithmic=is_logarithmic)


@dataclass(frozen=True)
class ThresholdOutcome:
    """The confusion matrix of a detector that flags the images whose scores are above a threshold.

    Attributes:
        threshold: The score threshold.
        passed: The number of true negatives: ID images that are not flagged.
        caught: The number of true positives: OOD images that are flagged.
        false_alarms: The pool indices of the false positives, by decreasing score.
        misses: The pool indices of the false negatives, by increasing score.
    """

    threshold: float
    passed: int
    caught: int
    false_alarms: Array
    misses: Array

    @property
    def counts(self) -> pd.DataFrame:
        """The confusion matrix, with the rows "ID" and "OOD" and the columns `flagged` and `passed`."""
        return pd.DataFrame(
            {"flagged": [len(self.false_alarms), self.caught], "passed": [self.passed, len(self.misses)]},
            index=["ID", "OOD"],
        )

    def precision(self, ood_rate: float) -> float:
        """Compute the precision that this threshold would have at another OOD prevalence.

        Args:
            ood_rate: The fraction of all images that are OOD, from 0 to 1.

        Returns:
            The expected fraction of flagged images that are OOD, or NaN if no image would be flagged.

        Raises:
            InvalidInputError: If `ood_rate` is out of range.
        """
        check_fraction(ood_rate, "ood_rate")
        false_positive_count = len(self.false_alarms)
        true_positive_fraction = ood_rate * self.caught / (self.caught + len(self.misses))
        false_positive_fraction = (1 - ood_rate) * false_positive_count / (false_positive_count + self.passed)
        flagged_fraction = true_positive_fraction + false_positive_fraction
        return true_positive_fraction / flagged_fraction if flagged_fraction else float("nan")


def compute_true_negative_rate(pool: Pool, detector: str | Detector | None, threshold: float) -> float:
    """Compute the fraction of ID images that a threshold does not flag.

    Args:
        pool: The pool of an OOD set or an audit set.
        detector: A detector or its label, or None for the default detector.
        threshold: The score above which an image is flagged.

    Returns:
        The true negative rate, from 0 to 1. `at_threshold` accepts it as `passing`.

    Raises:
        InvalidInputError: If `threshold` is NaN or not a number,
            or if `detector` is unknown or not supported by the model.
    """
    id_scores, _ = pool.split(pool.scores(detector))
    return float(np.mean(id_scores <= validate_scores(threshold, "threshold")))


def compute_threshold(pool: Pool, detector: str | Detector | None, passing: float = 0.95) -> float:
    """Return the lowest threshold at which the true negative rate of `detector` is at least `passing`."""
    check_fraction(passing, "passing")
    id_scores, _ = pool.split(pool.scores(detector))
    sorted_scores = np.sort(id_scores)
    # Round first, because 0.55 × 1,400 exceeds 770 in floating point.
    true_negative_count = math.ceil(round(passing * len(sorted_scores), 6))
    if not true_negative_count:
        return float(np.nextafter(sorted_scores[0], -np.inf))
    return float(sorted_scores[true_negative_count - 1])


def at_threshold(pool: Pool, detector: str | Detector | None, passing: float = 0.95) -> ThresholdOutcome:
    """Compute a detector's errors at the lowest threshold that reaches a given true negative rate.

    Args:
        pool: The pool of an OOD set.
        detector: A detector or its label, or None for the default detector.
        passing: The true negative rate: the fraction of ID images that are not flagged. Default: 0.95.

    Returns:
        The `threshold`, the numbers of true negatives (`passed`) and true positives (`caught`), and the pool indices of
        the false positives (`false_alarms`) and false negatives (`misses`). `counts` is the confusion matrix, and
        `precision(ood_rate)` is the precision at another OOD prevalence.

    Raises:
        InvalidInputError: If `pool` holds an audit set, if `passing` is not between 0 and 1,
            or if `detector` is unknown or not supported by the model.
    """
    pool.check_ood_labels()
    threshold = compute_threshold(pool, detector, passing)
    ranked_indices = pool.rank_images(detector)
    is_flagged = pool.scores(detector)[ranked_indices] > threshold
    is_ood = pool.is_target[ranked_indices]
    return ThresholdOutcome(
        threshold=threshold,
        passed=int((~is_flagged & ~is_ood).sum()),
        caught=int((is_flagged & is_ood).sum()),
        false_alarms=ranked_indices[is_flagged & ~is_ood],
        misses=ranked_indices[~is_flagged & is_ood][::-1],
    )
