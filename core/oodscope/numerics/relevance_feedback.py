"""Relevance feedback, which reorders the review queue from the verdicts so far.

Kernel ridge regression predicts each image's residual: its verdict (1 for OOD, 0 for ID) minus its prior probability.
"""

import threading
from dataclasses import dataclass

import numpy as np

from oodscope.runtime.lazy_array import Array, build_lazy_array
from oodscope.runtime.parallel import run_on_blocks

EVEN_ODDS_Z_SCORE = 2.5  # the prior z-score at which an image is equally likely to be OOD or ID
RESIDUAL_GAIN = 12.0  # the change in priority for a predicted residual of 1
RIDGE_PENALTY = 0.5  # relative to a kernel whose maximum is 1
# Both are fractions of the mean cosine distance between two images.
KERNEL_WIDTH_FRACTION = 0.6
SIMILAR_DISTANCE_FRACTION = 0.85  # within this distance, an image is reported as similar to a confirmed outlier

MAX_FITTED_VERDICT_COUNT = 2048
# A centre is a labelled image that has a kernel column. The fit is exact while every labelled image is a centre.
MAX_CENTER_COUNT = 512
MIN_CENTER_COUNT = 16
MAX_KERNEL_BYTES = 2**28  # for all columns together, so a very large set has fewer centres

_DIAGONAL_JITTER = 1e-5  # duplicate images make the kernel matrix singular
# Unit vectors quantised to multiples of 1 / 2048 have exact float32 inner products in any summation order. A kernel
# column is therefore the same whether it is computed alone or in a batch, and so is the ranking after a restart.
_QUANTIZATION_SCALE = 2048
_MAX_VARIANCE_SAMPLE_SIZE = 2048
_MIN_MEAN_DISTANCE = 1e-4


def compute_prior_z_scores(p_values: Array, id_count: int) -> Array:
    """Convert ascending conformal `p_values`, calibrated on `id_count` images, to strictly decreasing z-scores.

    Tied p-values are spread evenly, in their given order, over the interval just below them. That interval is at most
    1 / (1 + `id_count`) wide, and does not extend below the next lower p-value.
    """
    from scipy.special import ndtri

    unique_p_values, group_starts, group_indices, group_sizes = np.unique(
        p_values, return_index=True, return_inverse=True, return_counts=True
    )
    interval_widths = np.minimum(np.diff(unique_p_values, prepend=0), 1 / (1 + id_count))
    ranks_in_group = np.arange(len(p_values)) - group_starts[group_indices]
    fractions_of_interval = (ranks_in_group + 0.5) / group_sizes[group_indices]
    return -ndtri(p_values - interval_widths[group_indices] * (1 - fractions_of_interval))


class SimilarityKernel:
    """The kernel exp(−cosine distance / width) on `unit_features`, shape (n_images, n_features).

    The most recently requested columns are cached, so one additional verdict costs one pass over the images.
    """

    def __init__(self, unit_features: Array) -> None:
        def quantize_rows(rows: Array | slice) -> Array:
            return np.rint(unit_features[rows] * _QUANTIZATION_SCALE).astype(np.float32) / _QUANTIZATION_SCALE

        image_count = len(unit_features)
        self.vectors = build_lazy_array(image_count, quantize_rows)
        sample = unit_features[:: image_count // _MAX_VARIANCE_SAMPLE_SIZE + 1]
        # The mean cosine distance between unit vectors is the sum of their per-feature variances.
        mean_distance = float(sample.var(axis=0, dtype=np.float64).sum())
        self._width = KERNEL_WIDTH_FRACTION * max(mean_distance, _MIN_MEAN_DISTANCE)
        self._half_squared_norms = np.empty(image_count, np.float32)
        run_on_blocks(self._fill_half_squared_norms, image_count, 2048)
        self._cached_columns: dict[int, Array] = {}
        self._lock = threading.Lock()

    def get_columns(self, center_indices: list[int]) -> list[Array]:
        """Return the similarity of each image in `center_indices` to all images, one array (n_images,) per centre."""
        with self._lock:
            self._cached_columns = {
                index: self._cached_columns[index] for index in center_indices if index in self._cached_columns
            }
            missing_indices = [index for index in center_indices if index not in self._cached_columns]
            if missing_indices:
                columns = self._compute_columns(np.array(missing_indices))
                self._cached_columns.update(zip(missing_indices, columns, strict=True))
            return [self._cached_columns[index] for index in center_indices]

    def _fill_half_squared_norms(self, block: slice) -> None:
        vectors = self.vectors[block]
        self._half_squared_norms[block] = np.einsum("nd,nd->n", vectors, vectors) / 2

    def _compute_columns(self, center_indices: Array) -> list[Array]:
        centers = self.vectors[center_indices]
        image_count = len(self.vectors)
        columns = [np.empty(image_count, np.float32) for _ in center_indices]

        def fill_block(block: slice) -> None:
            exponents = centers @ self.vectors[block].T
            exponents -= self._half_squared_norms[center_indices, None] + self._half_squared_norms[block]
            exponents /= self._width
            for column, column_exponents in zip(columns, exponents, strict=True):
                np.exp(column_exponents, out=column[block])

        run_on_blocks(fill_block, image_count, 4096)
        return columns


@dataclass(frozen=True, eq=False)
class RelevanceFeedback:
    """The result of `apply_relevance_feedback`. Both arrays have shape (n_images,)."""

    # The prior z-score, raised near confirmed outliers and lowered near confirmed ID images.
    priority: Array
    # For an image that feedback raised to the flag threshold, the index of a similar confirmed outlier. Otherwise −1.
    similar_outlier_indices: Array


def apply_relevance_feedback(
    prior_z_scores: Array,
    kernel: SimilarityKernel,
    labeled_indices: Array,
    is_ood: Array,
    flag_threshold: float = np.inf,
) -> RelevanceFeedback:
    """Update the review priority of every image from the verdicts so far.

    Args:
        prior_z_scores: The priorities before any verdict, shape (n_images,).
        kernel: The similarity between those images.
        labeled_indices: The images that have a verdict, oldest verdict first, shape (n_labeled,).
        is_ood: Their verdicts, shape (n_labeled,).
        flag_threshold: The priority at or above which an image is flagged.
    """
    image_count = len(prior_z_scores)
    similar_outlier_indices = np.full(image_count, -1)
    if not len(labeled_indices):
        return RelevanceFeedback(prior_z_scores, similar_outlier_indices)

    column_bytes = 4 * image_count
    center_count = int(np.clip(MAX_KERNEL_BYTES // column_bytes, MIN_CENTER_COUNT, MAX_CENTER_COUNT))
    verdict_order = _order_verdicts(labeled_indices, is_ood, recent_count=center_count // 4)[:MAX_FITTED_VERDICT_COUNT]
    fitted_indices = labeled_indices[verdict_order]
    fitted_is_ood = is_ood[verdict_order]
    columns = kernel.get_columns(fitted_indices[:center_count].tolist())

    # Residuals are relative to a probability, so an outlier's residual is positive however high its prior is.
    prior_probabilities = 1 / (1 + np.exp(EVEN_ODDS_Z_SCORE - prior_z_scores[fitted_indices]))
    weights = _solve_kernel_ridge(columns, fitted_indices, fitted_is_ood - prior_probabilities)
    predicted_residuals = np.zeros(image_count, np.float32)
    for weight, column in zip(weights.tolist(), columns, strict=True):
        predicted_residuals += weight * column
    priority = prior_z_scores + RESIDUAL_GAIN * predicted_residuals

    # The kernel is wide, so each verdict shifts all priorities slightly. That common shift is not evidence.
    centered_priority = priority - RESIDUAL_GAIN * np.median(predicted_residuals)
    promoted_indices = np.flatnonzero((prior_z_scores < flag_threshold) & (centered_priority >= flag_threshold))
    min_similarity = np.exp(-SIMILAR_DISTANCE_FRACTION / KERNEL_WIDTH_FRACTION)
    best_similarities = np.full(len(promoted_indices), min_similarity, np.float32)
    for column_index in np.flatnonzero(fitted_is_ood[:center_count]):
        similarities = columns[column_index][promoted_indices]
        similar_outlier_indices[promoted_indices[similarities > best_similarities]] = fitted_indices[column_index]
        np.maximum(best_similarities, similarities, out=best_similarities)
    return RelevanceFeedback(priority, similar_outlier_indices)


def _solve_kernel_ridge(columns: list[Array], fitted_indices: Array, residuals: Array) -> Array:
    """Return one weight per kernel column, by subset of regressors (Rasmussen and Williams, 2006, section 8.3.1).

    The centres are the first `len(columns)` of `fitted_indices`. If all are centres, this is kernel ridge regression.
    """
    center_count = len(columns)
    cross_kernel = np.array([column[fitted_indices] for column in columns], np.float64)
    center_kernel = cross_kernel[:, :center_count] + _DIAGONAL_JITTER * np.eye(center_count)
    return np.linalg.solve(cross_kernel @ cross_kernel.T + RIDGE_PENALTY * center_kernel, cross_kernel @ residuals)


def _order_verdicts(labeled_indices: Array, is_ood: Array, recent_count: int) -> Array:
    """Return a permutation of the verdicts: the `recent_count` newest, then older OOD and ID verdicts alternately.

    The older verdicts are ordered by a hash of the image index, so one additional verdict changes few of the centres.
    """
    newest_first = np.arange(len(labeled_indices))[::-1]
    older_verdicts = newest_first[recent_count:]
    golden_ratio_hashes = labeled_indices[older_verdicts] * (np.sqrt(5) - 1) / 2 % 1
    older_verdicts = older_verdicts[np.argsort(golden_ratio_hashes)]
    older_is_ood = is_ood[older_verdicts]
    ranks_within_label = np.where(older_is_ood, older_is_ood.cumsum(), (~older_is_ood).cumsum())
    interleaved_verdicts = older_verdicts[np.argsort(ranks_within_label, stable=True)]
    return np.r_[newest_first[:recent_count], interleaved_verdicts]
