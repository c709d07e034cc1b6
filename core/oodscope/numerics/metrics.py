"""OOD detection metrics, percentile ranks and conformal p-values. OOD is the positive class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from oodscope.numerics.validation import validate_score_vector, validate_scores
from oodscope.runtime.errors import InvalidInputError, format_suggestion
from oodscope.runtime.lazy_array import Array

METRIC_NAMES = ("auroc", "aupr", "fpr95", "fpr95_id_positive")
# Failure detection. "aurc" counts misclassified ID images as errors; "aurc_ood" also counts every OOD image.
FAILURE_METRIC_NAMES = ("aurc", "aurc_ood")


@dataclass(frozen=True)
class DetectionCurve:
    """The numbers of ID and OOD images that score at least each threshold, in order of decreasing threshold.

    Both arrays have shape (..., n_thresholds) and start at zero. Leading axes hold one curve per resample.
    """

    false_positives: Array
    true_positives: Array

    @classmethod
    def from_scores(cls, id_scores: ArrayLike, ood_scores: ArrayLike, weights: Array | None = None) -> DetectionCurve:
        """Build the curve of two score vectors. `weights`, shape (..., n_id + n_ood), is each image's multiplicity."""
        id_scores = validate_score_vector(id_scores, "id_scores")
        ood_scores = validate_score_vector(ood_scores, "ood_scores")
        scores = np.concatenate([id_scores, ood_scores])
        order = np.argsort(-scores)
        sorted_scores = scores[order]
        # Tied scores share one threshold.
        is_boundary = np.r_[True, sorted_scores[1:] != sorted_scores[:-1], True]
        boundary_indices = np.flatnonzero(is_boundary)
        sorted_weights = np.ones(len(scores), np.int32) if weights is None else weights.take(order, axis=-1)

        def accumulate_counts(counts: Array) -> Array:
            cumulative_counts = np.cumulative_sum(counts, axis=-1, dtype=np.int32, include_initial=True)
            return cumulative_counts.take(boundary_indices, axis=-1)

        is_ood = order >= len(id_scores)
        true_positives = accumulate_counts(sorted_weights * is_ood)
        false_positives = accumulate_counts(sorted_weights) - true_positives
        return cls(false_positives, true_positives)

    @property
    def fpr(self) -> Array:
        """The false positive rate at each threshold."""
        return self.false_positives / self.false_positives[..., -1:]

    @property
    def tpr(self) -> Array:
        """The true positive rate at each threshold."""
        return self.true_positives / self.true_positives[..., -1:]

    @property
    def precision(self) -> Array:
        """The precision at each threshold, or 0 where no image reaches the threshold."""
        return self.true_positives / np.maximum(self.true_positives + self.false_positives, 1)

    def compute_metrics(self) -> Array:
        """Return the metrics in the order of `METRIC_NAMES`, shape (..., 4)."""
        fpr = self.fpr
        tpr = self.tpr
        tpr_steps = np.diff(tpr, axis=-1)
        auroc = 1 - (tpr_steps * (fpr[..., 1:] + fpr[..., :-1])).sum(axis=-1) / 2
        aupr = (tpr_steps * self.precision[..., 1:]).sum(axis=-1)

        # 95% is 19 / 20. Comparing integers ensures that a rate of exactly 95% is not missed through rounding.
        id_count = self.false_positives[..., -1:]
        ood_count = self.true_positives[..., -1:]
        tpr95_index = np.count_nonzero(20 * self.true_positives < 19 * ood_count, axis=-1, keepdims=True)
        tnr95_index = np.count_nonzero(20 * self.false_positives <= id_count, axis=-1, keepdims=True) - 1
        fpr95 = np.take_along_axis(fpr, tpr95_index, axis=-1)[..., 0]
        fpr95_id_positive = 1 - np.take_along_axis(tpr, tnr95_index, axis=-1)[..., 0]

        metrics = np.stack([auroc, aupr, fpr95, fpr95_id_positive], axis=-1)
        return np.clip(metrics, 0, 1)


def check_metric_name(metric: str, supported_metrics: Sequence[str] = METRIC_NAMES) -> None:
    """Raise `InvalidInputError` unless `metric` is one of `supported_metrics`."""
    if metric not in supported_metrics:
        suggestion = format_suggestion(metric, supported_metrics)
        raise InvalidInputError(f'There is no interval or test for "{metric}". {suggestion}')


def compute_metrics(scores: Array, is_ood: Array) -> Array:
    """Return the metrics in the order of `METRIC_NAMES` for `scores` and the mask `is_ood`, both shape (n_images,)."""
    return DetectionCurve.from_scores(scores[~is_ood], scores[is_ood]).compute_metrics()


def evaluate(id_scores: ArrayLike, ood_scores: ArrayLike) -> dict[str, float]:
    """Measure how well scores separate OOD images from ID images.

    Args:
        id_scores: Scores of ID images, shape (n_id,). Higher means more likely OOD.
        ood_scores: Scores of OOD images, shape (n_ood,).

    Returns:
        Four metrics in [0, 1], by name. `auroc` is the area under the ROC curve. `aupr` is the average precision with
        OOD as the positive class. `fpr95` is the fraction of ID images that are flagged when 95% of OOD images are.
        `fpr95_id_positive` is the fraction of OOD images that are accepted when 95% of ID images are.

    Raises:
        InvalidInputError: If either argument is empty, is not a one-dimensional numeric array, or contains NaN.
    """
    metrics = DetectionCurve.from_scores(id_scores, ood_scores).compute_metrics()
    return dict(zip(METRIC_NAMES, metrics.tolist(), strict=True))


def compute_aurc(scores: Array, is_error: Array) -> float:
    """Return the area under the risk–coverage curve: the mean over n of the error rate among the n lowest `scores`.

    Tied images each count as the error rate of their tie group, which is the expectation under a random order.
    """
    _, tie_group_indices, tie_group_sizes = np.unique(scores, return_inverse=True, return_counts=True)
    tie_group_error_rates = np.bincount(tie_group_indices, is_error) / tie_group_sizes
    expected_errors = np.repeat(tie_group_error_rates, tie_group_sizes)
    risks = expected_errors.cumsum() / np.arange(1, len(expected_errors) + 1)
    return float(np.mean(risks))


def compute_percentile_ranks(scores: Array, reference_scores: Array) -> Array:
    """Return the fraction of `reference_scores` below each of `scores`, in [0, 1]. A tie counts as one half."""
    insertion_indices = _find_insertion_indices(scores, reference_scores, "left", "right")
    return insertion_indices.sum(axis=0) / (2 * len(reference_scores))


def _find_insertion_indices(scores: Array, reference_scores: Array, *sides: Literal["left", "right"]) -> Array:
    """Return `np.searchsorted` of `scores` in the sorted `reference_scores`, shape (n_sides, *scores.shape)."""
    sorted_references = np.sort(reference_scores)
    # Searching in ascending order avoids CPU cache misses in a large array.
    order = np.argsort(scores, axis=None)
    sorted_scores = scores.ravel()[order]
    indices = np.empty((len(sides), scores.size), np.intp)
    indices[:, order] = [np.searchsorted(sorted_references, sorted_scores, side) for side in sides]
    return indices.reshape(len(sides), *scores.shape)


def p_values(scores: ArrayLike, id_scores: ArrayLike) -> Array:
    """Return the split-conformal p-value of each score: (1 + ID scores at least as high) / (1 + ID scores).

    Args:
        scores: OOD scores of any shape. Higher means more likely OOD.
        id_scores: Scores of held-out ID images, shape (n_id,).

    Returns:
        P-values in (0, 1], with the shape of `scores`.

    Raises:
        InvalidInputError: If either argument contains NaN, or `id_scores` is empty or not one-dimensional.
    """
    scores = validate_scores(scores, "scores")
    id_scores = validate_score_vector(id_scores, "id_scores")
    lower_counts = _find_insertion_indices(scores, id_scores, "left")[0]
    return (1 + len(id_scores) - lower_counts) / (1 + len(id_scores))
