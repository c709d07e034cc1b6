"""Whitening of concatenated layers, so that the within-class covariance is approximately the identity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oodscope.numerics.gaussian import compute_class_means, compute_second_moment, group_indices_by_class
from oodscope.numerics.kernels import map_kernel
from oodscope.runtime.lazy_array import Array

MAX_COVARIANCE_SAMPLES = 20_000  # images
# This floor keeps the ridge positive when each class is one image, or duplicates of one image.
_MIN_COVARIANCE_TRACE = 1e-2
_MIN_RELATIVE_SINGULAR_VALUE = 1e-4
_MIN_SQUARED_DISTANCE = 1e-3


@dataclass(frozen=True)
class ClassDistances:
    """Squared distances in a `WhitenedSpace`, shape (n_images,), with an offset that keeps their logarithms finite."""

    nearest_class: Array  # the index of the nearest class mean
    full_distance: Array  # to that class mean, in all dimensions
    class_distance: Array  # to that class mean, in the between-class subspace
    center_distance: Array  # to the overall mean, in the between-class subspace


@dataclass(frozen=True)
class WhitenedSpace:
    """An affine map that whitens the within-class covariance, and the class means under that map."""

    center: Array  # (n_features,)
    transform: Array  # (n_features, n_features)
    class_means: Array  # (n_classes, n_features), whitened
    class_axes: Array  # (n_features, at most n_classes − 1), an orthonormal basis of the between-class subspace
    within_class_variance: Array  # scalar, the within-class variance summed over that basis

    @classmethod
    def fit(
        cls,
        features: Array,
        labels: Array | None,
        layers: Sequence[tuple[int, float]],
        ridge: float,
        rows: Array,
        min_layer_std: float = 1e-4,
    ) -> WhitenedSpace:
        """Fit the whitening transform to the training images in `rows`.

        Args:
            features: Concatenated layers, shape (n_images, n_features).
            labels: Class labels, shape (n_images,), or None for one class.
            layers: The column count and the weight of each layer. A layer is scaled so that its total standard
                deviation equals its weight.
            ridge: The multiple of the mean within-class variance that is added in every direction, so that directions
                in which `rows` happen not to vary do not dominate the distances.
            rows: Row indices in random order. The covariance uses the first `MAX_COVARIANCE_SAMPLES`.
            min_layer_std: The lower bound on a layer's standard deviation before scaling.
        """
        classes, indices_by_class = group_indices_by_class(None if labels is None else labels[rows], len(rows))
        rows_by_class = [rows[indices] for indices in indices_by_class]
        class_sizes = [len(indices) for indices in indices_by_class]
        class_means = compute_class_means(features, rows_by_class).astype(np.float32)
        center = np.average(class_means, axis=0, weights=class_sizes).astype(np.float32)
        centered_means = class_means - center

        sample_rows = rows[:MAX_COVARIANCE_SAMPLES]
        sample_size = len(sample_rows)
        sample_classes = np.zeros(sample_size, int) if labels is None else np.searchsorted(classes, labels[sample_rows])

        def subtract_class_means(block: slice) -> Array:
            return features[sample_rows[block]] - class_means[sample_classes[block]]

        covariance = compute_second_moment(subtract_class_means, sample_size)
        sample_class_sizes = np.bincount(sample_classes, minlength=len(classes))
        between_class_variances = sample_class_sizes @ np.square(centered_means) / sample_size
        scales = _compute_column_scales(covariance.diagonal() + between_class_variances, layers, min_layer_std)
        covariance *= scales
        covariance *= scales[:, None]
        ridge_variance = ridge * max(covariance.trace(), _MIN_COVARIANCE_TRACE) / len(covariance)
        covariance[np.diag_indices_from(covariance)] += ridge_variance
        inverse_factor = _invert_cholesky_factor(covariance)

        transform = scales[:, None] * inverse_factor
        whitened_means = centered_means @ transform
        class_axes = _compute_class_axes(whitened_means)
        # Each whitened axis has unit variance including the ridge, so the ridge's contribution is subtracted.
        variance = class_axes.shape[1] - ridge_variance * np.square(inverse_factor @ class_axes).sum()
        within_class_variance = np.array(max(variance, _MIN_SQUARED_DISTANCE), np.float32)
        return cls(center, transform, whitened_means, np.ascontiguousarray(class_axes), within_class_variance)

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> WhitenedSpace:
        """Rebuild an instance from the arrays that `to_state` returned."""
        return cls(state["centre"], state["transform"], state["means"], state["axes"], state["spread"])

    def to_state(self) -> dict[str, Array]:
        """Return the fitted arrays by key. Saved guards store these keys, so they must not change."""
        return {
            "centre": self.center,
            "transform": self.transform,
            "means": self.class_means,
            "axes": self.class_axes,
            "spread": self.within_class_variance,
        }

    def whiten(self, features: Array) -> Array:
        """Return `features`, shape (n_images, n_features), in whitened coordinates."""
        return (features - self.center) @ self.transform

    def compute_distances(self, features: Array) -> ClassDistances:
        """Whiten `features`, and return each row's squared distances to its nearest class and to the overall mean."""
        half_squared_norms = np.square(self.class_means).sum(axis=1) / 2
        constants = self.center, self.transform, self.class_means, half_squared_norms, self.class_axes
        multiplications_per_row = self.transform.size + self.class_means.size + 2 * self.class_axes.size
        columns = map_kernel(_compute_class_distances, features, constants, multiplications_per_row).T
        nearest_classes, full_distances, class_distances, center_distances = columns
        return ClassDistances(
            nearest_class=nearest_classes.astype(int),
            full_distance=full_distances + _MIN_SQUARED_DISTANCE,
            class_distance=class_distances + self.within_class_variance,
            center_distance=center_distances + self.within_class_variance,
        )


def _compute_class_distances(
    xp: Any,
    features: Array,
    center: Array,
    transform: Array,
    class_means: Array,
    half_squared_norms: Array,
    class_axes: Array,
) -> Array:
    """Return the four fields of `ClassDistances` as columns, without their offsets."""
    points = (features - center) @ transform
    nearest_classes = (points @ class_means.T - half_squared_norms).argmax(axis=1)
    residuals = points - class_means[nearest_classes]
    full_distances = xp.square(residuals).sum(axis=1)
    class_distances = xp.square(residuals @ class_axes).sum(axis=1)
    center_distances = xp.square(points @ class_axes).sum(axis=1)
    class_column = xp.asarray(nearest_classes, dtype=xp.float64)
    return xp.column_stack([class_column, full_distances, class_distances, center_distances])


def _compute_column_scales(column_variances: Array, layers: Sequence[tuple[int, float]], min_std: float) -> Array:
    """Return one factor per column that scales each layer's total standard deviation to the layer's weight."""
    column_counts, weights = zip(*layers, strict=True)
    layer_boundaries = np.cumsum(column_counts)[:-1]
    layer_variances = np.array([variances.sum() for variances in np.split(column_variances, layer_boundaries)])
    layer_stds = np.sqrt(np.maximum(layer_variances, min_std**2))
    return np.repeat(weights / layer_stds, column_counts).astype(np.float32)


def _invert_cholesky_factor(covariance: Array) -> Array:
    """Return L⁻ᵀ, where L Lᵀ is the positive definite `covariance`, which is overwritten."""
    from scipy.linalg import lapack

    # LAPACK works in place on a Fortran-ordered array, and a symmetric matrix equals its transpose.
    factor, status = lapack.spotrf(covariance.T, lower=True, overwrite_a=True)
    assert status == 0, "the ridge makes the covariance positive definite"
    inverse_factor, _ = lapack.strtri(factor, lower=True, overwrite_c=True)
    return inverse_factor.T


def _compute_class_axes(class_means: Array) -> Array:
    """Return an orthonormal basis of the subspace in which `class_means` differ, shape (n_features, rank)."""
    max_rank = len(class_means) - 1
    _, singular_values, directions = np.linalg.svd(class_means - class_means.mean(axis=0), full_matrices=False)
    is_retained = singular_values[:max_rank] > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    return directions[:max_rank][is_retained].T
