"""Selective classification: the classifier's error rate on the images that a detector accepts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.detectors import Detector
from oodscope.detectors.introspection import is_transductive
from oodscope.experiment import Pool
from oodscope.numerics.validation import check_fraction
from oodscope.runtime.errors import InvalidInputError


@dataclass(frozen=True)
class AccuracyThreshold:
    """The point of a risk–coverage curve that reaches a target accuracy.

    Attributes:
        threshold: The highest score that is accepted.
        accuracy: The fraction of accepted images that are ID and classified correctly.
        coverage: The fraction of all images that are accepted.
        id_coverage: The fraction of ID images that are accepted.
        ood_coverage: The fraction of OOD images that are accepted.
    """

    threshold: float
    accuracy: float
    coverage: float
    id_coverage: float
    ood_coverage: float


def compute_risk_coverage(
    pool: Pool, detector: str | Detector | None = None, ood_rate: float | None = None
) -> pd.DataFrame:
    """Compute the risk–coverage curve of a classifier that rejects the images that a detector scores highest.

    An accepted image is an error if it is OOD or misclassified. ID images without a label are omitted.

    Args:
        pool: The pool of an OOD set.
        detector: A detector or its label. Default: the pool's default detector.
        ood_rate: The fraction of images that are OOD in deployment, at least 0 and below 1. Default: that of the pool.

    Returns:
        One row per distinct score, in ascending order. Images that score at most `threshold` are accepted. They are
        the fraction `coverage` of all images, `id_coverage` of the ID images and `ood_coverage` of the OOD images.
        `risk` is their error rate, and `accuracy` is 1 − `risk`. The other columns are `detector` and `uses_pool`.

    Raises:
        InvalidInputError: If `pool` holds an audit set, if the model has no classifier or `id` has no labels, if
            `ood_rate` is out of range, or if `detector` is unknown or not supported by the model.
    """
    pool.check_ood_labels()
    if pool.accuracy is None:
        raise InvalidInputError(
            f'A risk–coverage curve needs a classifier, and "id" images with its classes as labels. Model '
            f'"{pool.run.name}" has no logits, or "id" has no such labels.'
        )
    resolved_detector = pool.run.get_detector(detector)
    id_scores, ood_scores = pool.split(pool.scores(resolved_detector))
    id_errors = pool.id_classification_errors
    labeled_scores = id_scores[~np.isnan(id_errors)]
    ood_weight = 1.0 if ood_rate is None else _compute_ood_weight(ood_rate, len(labeled_scores), len(ood_scores))

    # Without weight, an OOD image below every ID image would give a point at which nothing is accepted.
    thresholds = np.unique(np.r_[labeled_scores, ood_scores] if ood_weight else labeled_scores)
    id_counts = np.searchsorted(np.sort(labeled_scores), thresholds, side="right")
    ood_counts = np.searchsorted(np.sort(ood_scores), thresholds, side="right")
    correct_counts = np.searchsorted(np.sort(id_scores[id_errors == 0]), thresholds, side="right")
    accepted_weights = id_counts + ood_weight * ood_counts
    accuracies = correct_counts / accepted_weights
    return pd.DataFrame(
        {
            "detector": resolved_detector.label,
            "threshold": thresholds,
            "coverage": accepted_weights / accepted_weights[-1],
            "risk": 1 - accuracies,
            "accuracy": accuracies,
            "id_coverage": id_counts / len(labeled_scores),
            "ood_coverage": ood_counts / len(ood_scores),
            "uses_pool": is_transductive(resolved_detector),
        }
    )


def _compute_ood_weight(ood_rate: float, id_count: int, ood_count: int) -> float:
    """Return the weight of an OOD image, relative to an ID image, at which they are the fraction `ood_rate` of all."""
    check_fraction(ood_rate, "ood_rate")
    if ood_rate == 1:
        raise InvalidInputError("ood_rate must be below 1, since no OOD image can be classified correctly; got 1.")
    return ood_rate / (1 - ood_rate) * id_count / ood_count


def find_accuracy_threshold(curve: pd.DataFrame, target_accuracy: float) -> AccuracyThreshold | None:
    """Find the threshold that accepts the most images while their accuracy reaches a target.

    Args:
        curve: One detector's frame from `compute_risk_coverage`.
        target_accuracy: The required accuracy on the accepted images, from 0 to 1.

    Returns:
        The threshold with its accuracy and coverage, or None if no threshold reaches `target_accuracy`.

    Raises:
        InvalidInputError: If `target_accuracy` is out of range, or if `curve` has several detectors.
    """
    check_fraction(target_accuracy, "target_accuracy")
    if curve["detector"].nunique() > 1:
        raise InvalidInputError(f"curve must have one detector; got {', '.join(curve['detector'].unique())}.")
    thresholds = curve["threshold"][curve["accuracy"] >= target_accuracy]
    if thresholds.empty:
        return None
    point = curve.loc[thresholds.idxmax()]
    return AccuracyThreshold(
        threshold=float(point["threshold"]),
        accuracy=float(point["accuracy"]),
        coverage=float(point["coverage"]),
        id_coverage=float(point["id_coverage"]),
        ood_coverage=float(point["ood_coverage"]),
    )
