"""Class-conditional Gaussians fitted to training features, with a shared covariance or one covariance per class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from oodscope.numerics.kernels import iter_kernel_results, map_kernel
from oodscope.runtime import memory
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks, map_in_parallel, split_into_blocks

_MOMENT_BLOCK_ROWS = 4096
_PSEUDO_INVERSE_CUTOFF = 1e-10  # relative to the largest eigenvalue
_MIN_RELATIVE_VARIANCE = 1e-6  # relative to the largest eigenvalue
_MIN_VARIANCE = 1e-14
# A class with fewer images per axis than this has its covariance shrunk towards the shared covariance.
_MIN_UNSHRUNK_IMAGES_PER_AXIS = 3
# The squared distance along one axis of a Gaussian is chi-squared with one degree of freedom, whose mean is 1.
_CHI_SQUARED_STD = np.sqrt(2)
_MIN_DISTANCE_STD = 1e-6
_MAX_BOUND_SAMPLE_CLASSES = 256


def group_indices_by_class(labels: Array | None, row_count: int) -> tuple[Array, list[Array]]:
    """Return the sorted classes of `labels`, and the row indices of each class. `labels=None` means one class."""
    if labels is None:
        labels = np.full(row_count, "")
    classes, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    rows_in_class_order = np.argsort(class_indices, kind="stable")
    class_boundaries = np.cumsum(class_sizes)[:-1]
    return classes, np.split(rows_in_class_order, class_boundaries)


def compute_class_means(features: Array, rows_by_class: list[Array]) -> Array:
    """Return the float64 mean of `features` over each index array in `rows_by_class`, shape (n_classes, n_features)."""

    def compute_mean(rows: Array) -> Array:
        blocks = split_into_blocks(len(rows), _MOMENT_BLOCK_ROWS)
        block_sums = [features[rows[block]].sum(axis=0, dtype=np.float64) for block in blocks]
        return np.sum(block_sums, axis=0) / len(rows)

    class_means = map_in_parallel(compute_mean, rows_by_class)
    return np.array(list(class_means))


def compute_second_moment(get_rows: Callable[[slice], Array], row_count: int) -> Array:
    """Return the mean of x xᵀ over `row_count` rows, shape (n_features, n_features).

    `get_rows` is called with one block of row indices at a time. The result has the dtype of its rows.
    """
    feature_count = get_rows(slice(0, 1)).shape[1]
    block_sums = iter_kernel_results(
        lambda _, rows: rows.T @ rows, get_rows, row_count, (), feature_count**2, _MOMENT_BLOCK_ROWS
    )
    return reduce(np.add, block_sums) / row_count


@dataclass(frozen=True)
class _Moments:
    class_means: Array
    within_class_covariance: Array
    overall_mean: Array
    overall_covariance: Array


def _compute_moments(features: Array, rows_by_class: list[Array]) -> _Moments:
    class_means = compute_class_means(features, rows_by_class)
    class_indices = np.empty(len(features), np.intp)
    for class_index, rows in enumerate(rows_by_class):
        class_indices[rows] = class_index

    def subtract_class_means(block: slice) -> Array:
        return features[block] - class_means[class_indices[block]]

    within_class_covariance = compute_second_moment(subtract_class_means, len(features))
    class_fractions = np.array([len(rows) for rows in rows_by_class]) / len(features)
    overall_mean = class_fractions @ class_means
    centered_means = class_means - overall_mean
    between_class_covariance = (centered_means.T * class_fractions) @ centered_means
    overall_covariance = within_class_covariance + between_class_covariance
    return _Moments(class_means, within_class_covariance, overall_mean, overall_covariance)


def _compute_whitening_matrix(covariance: Array) -> Array:
    """Return W, shape (n_features, rank), such that W Wᵀ is the pseudo-inverse of `covariance`."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_retained = eigenvalues > max(_PSEUDO_INVERSE_CUTOFF * eigenvalues[-1], 0)
    return eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])


@dataclass(frozen=True)
class SharedGaussian:
    """Class-conditional Gaussians with one shared covariance, and a background Gaussian of all training features."""

    class_means: Array  # (n_classes, n_features)
    class_whitening: Array  # (n_features, rank), of the within-class covariance
    overall_mean: Array  # (n_features,)
    overall_whitening: Array  # (n_features, rank), of the overall covariance

    @classmethod
    def fit(cls, features: Array, labels: Array | None) -> SharedGaussian:
        """Fit to `features`, shape (n_images, n_features). `labels=None` means one class."""
        _, rows_by_class = group_indices_by_class(labels, len(features))
        moments = _compute_moments(features, rows_by_class)
        class_whitening = _compute_whitening_matrix(moments.within_class_covariance)
        overall_whitening = _compute_whitening_matrix(moments.overall_covariance)
        return cls(moments.class_means, class_whitening, moments.overall_mean, overall_whitening)

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> SharedGaussian:
        """Rebuild an instance from the arrays that `to_state` returned."""
        return cls(state["means"], state["whitening"], state["mean"], state["overall_whitening"])

    def to_state(self) -> dict[str, Array]:
        """Return the fitted arrays by key. Saved guards store these keys, so they must not change."""
        return {
            "means": self.class_means,
            "whitening": self.class_whitening,
            "mean": self.overall_mean,
            "overall_whitening": self.overall_whitening,
        }

    def compute_nearest_class_distances(self, features: Array) -> Array:
        """Return the squared Mahalanobis distance from each row of `features` to the nearest class mean."""
        whitened_means = (self.class_means - self.overall_mean) @ self.class_whitening
        half_squared_norms = np.square(whitened_means).sum(axis=1) / 2
        constants = self.overall_mean, self.class_whitening, whitened_means, half_squared_norms
        multiplications_per_row = self.class_whitening.size + whitened_means.size
        return map_kernel(_compute_nearest_mean_distances, features, constants, multiplications_per_row)

    def compute_background_distances(self, features: Array) -> Array:
        """Return the squared Mahalanobis distance of each row of `features` under the background Gaussian."""
        constants = self.overall_mean, self.overall_whitening
        return map_kernel(_compute_whitened_squared_norms, features, constants, self.overall_whitening.size)


def _compute_nearest_mean_distances(
    xp: Any, features: Array, center: Array, whitening: Array, whitened_means: Array, half_squared_norms: Array
) -> Array:
    points = (features - center) @ whitening
    nearest_classes = (points @ whitened_means.T - half_squared_norms).argmax(axis=1)
    return xp.square(points - whitened_means[nearest_classes]).sum(axis=1)


def _compute_whitened_squared_norms(xp: Any, features: Array, center: Array, whitening: Array) -> Array:
    return xp.square((features - center) @ whitening).sum(axis=1)


@dataclass(frozen=True)
class ClassGaussians:
    """One Gaussian per class, in the subspace of the leading principal axes of the L2-normalised features.

    MD(d, c) is the squared one-dimensional Mahalanobis distance along eigenvector d of the covariance of class c.
    The deviation dev(d, c) is MD(d, c) standardised by its mean and standard deviation on the training images of c.
    """

    classes: Array  # (n_classes,)
    center: Array  # (n_features,)
    principal_axes: Array  # (n_features, n_axes)
    class_means: Array  # (n_classes, n_axes)
    whitenings: Array  # (n_classes, n_axes, n_axes), with columns in order of decreasing variance
    distance_means: Array  # (n_classes, n_axes), the mean of MD(d, c)
    distance_stds: Array  # (n_classes, n_axes), the standard deviation of MD(d, c)

    @classmethod
    def fit(cls, unit_features: Array, labels: Array | None, max_axis_count: int) -> ClassGaussians:
        """Fit to `unit_features`, shape (n_images, n_features), on at most `max_axis_count` principal axes."""
        classes, rows_by_class = group_indices_by_class(labels, len(unit_features))
        moments = _compute_moments(unit_features, rows_by_class)
        variances, eigenvectors = np.linalg.eigh(moments.overall_covariance)
        # The absolute floor, and the minimum of one axis, handle a training set of identical rows.
        variance_floor = max(_MIN_RELATIVE_VARIANCE * variances[-1], _MIN_VARIANCE)
        rank = (variances > variance_floor).sum()
        axis_count = int(np.clip(rank, 1, max_axis_count))
        principal_axes = np.ascontiguousarray(eigenvectors[:, ::-1][:, :axis_count])
        shared_covariance = principal_axes.T @ moments.within_class_covariance @ principal_axes
        memory.require_memory(
            8 * len(classes) * axis_count**2,
            f"A Gaussian for each of {len(classes):,} classes",
            "Lower `dimensions`, or check the labels.",
        )

        def fit_class(class_index: int) -> tuple[Array, Array, Array]:
            rows = rows_by_class[class_index]
            class_mean = moments.class_means[class_index]
            points = map_blocks(lambda block: (unit_features[rows[block]] - class_mean) @ principal_axes, len(rows))
            return _fit_class_gaussian(points, shared_covariance, variance_floor)

        class_fits = map_in_parallel(fit_class, range(len(classes)))
        whitenings, distance_means, distance_stds = map(np.array, zip(*class_fits, strict=True))
        center = moments.overall_mean
        class_means = (moments.class_means - center) @ principal_axes
        return cls(classes, center, principal_axes, class_means, whitenings, distance_means, distance_stds)

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> ClassGaussians:
        """Rebuild an instance from the arrays that `to_state` returned."""
        return cls(
            state["classes"],
            state["centre"],
            state["axes"],
            state["means"],
            state["whitenings"],
            state["typical"],
            state["spreads"],
        )

    def to_state(self) -> dict[str, Array]:
        """Return the fitted arrays by key. Saved guards store these keys, so they must not change."""
        return {
            "classes": self.classes,
            "centre": self.center,
            "axes": self.principal_axes,
            "means": self.class_means,
            "whitenings": self.whitenings,
            "typical": self.distance_means,
            "spreads": self.distance_stds,
        }

    def project(self, unit_features: Array) -> Array:
        """Return the float32 coordinates of `unit_features` on the principal axes, shape (n_images, n_axes)."""

        def project_block(block: slice) -> Array:
            points = (unit_features[block] - self.center) @ self.principal_axes
            return points.astype(np.float32)

        return map_blocks(project_block, len(unit_features))

    def compute_axis_distances(self, points: Array, class_index: int) -> Array:
        """Return MD(d, c) of the projected `points` for c = `class_index`, shape (n_images, n_axes)."""
        class_mean = self.class_means[class_index].astype(np.float32)
        whitening = self.whitenings[class_index].astype(np.float32)
        return _compute_axis_distances(points, class_mean, whitening)

    def compute_deviations(self, distances: Array, class_index: int) -> Array:
        """Convert `distances` from MD(d, c) to dev(d, c) for c = `class_index`, in place, and return the array."""
        distance_means = self.distance_means[class_index].astype(np.float32)
        inverse_stds = (1 / self.distance_stds[class_index]).astype(np.float32)
        return _standardize_in_place(distances, distance_means, inverse_stds)

    def compute_bound_direction(self, class_index: int) -> Array:
        """Return a unit vector, shape (n_axes,), close to dev(·, `class_index`) of the images of other classes."""
        stride = 1 + len(self.class_means) // _MAX_BOUND_SAMPLE_CLASSES
        sampled_means = self.class_means[::stride].astype(np.float32)
        distances = self.compute_axis_distances(sampled_means, class_index)
        direction = (1 + distances.mean(axis=0, dtype=np.float64)) / self.distance_stds[class_index]
        direction /= np.linalg.norm(direction)
        return direction.astype(np.float32)

    def compute_class_tables(self, points: Array, class_block: slice) -> dict[str, Array]:
        """Summarise the distances from the projected `points` to the classes in `class_block`.

        Returns:
            "distance": The minimum of Σ_d MD(d, c) over those classes, shape (n_images,).
            "cost": Σ_d dev(d, c)², shape (n_images, n_block_classes).
            "along": The component of dev(·, c) along `compute_bound_direction(c)`, with the shape of "cost".
            It is used only as a lower bound, so it is rounded down to float16.
        """
        class_indices = range(class_block.start, class_block.stop)
        class_parameters = (
            self.class_means[class_block],
            self.whitenings[class_block],
            self.distance_means[class_block],
            1 / self.distance_stds[class_block],
            [self.compute_bound_direction(class_index) for class_index in class_indices],
        )
        constants = [np.asarray(values, np.float32) for values in class_parameters]
        min_distances = np.empty(len(points), np.float32)
        costs = np.empty((len(points), len(class_indices)), np.float32)
        lower_bounds = np.empty(costs.shape, np.float16)
        block = slice(0, 0)
        for tables in iter_kernel_results(
            _summarize_class_distances, points.__getitem__, len(points), constants, self.whitenings[class_block].size
        ):
            block = slice(block.stop, block.stop + len(tables))
            min_distances[block] = tables[:, 0].min(axis=1)
            costs[block] = tables[:, 1]
            with np.errstate(over="ignore"):
                lower_bounds[block] = np.nextafter(tables[:, 2].astype(np.float16), -np.inf)
        return {"distance": min_distances, "cost": costs, "along": lower_bounds}


def _compute_axis_distances(points: Array, class_mean: Array, whitening: Array) -> Array:
    distances = (points - class_mean) @ whitening
    distances *= distances
    return distances


def _standardize_in_place(values: Array, means: Array, inverse_stds: Array) -> Array:
    values -= means
    values *= inverse_stds
    return values


def _summarize_class_distances(xp: Any, points: Array, *class_parameters: Array) -> Array:
    """Return the "distance", "cost" and "along" of `points` for each class, shape (n_images, 3, n_classes)."""
    class_count = len(class_parameters[0])
    tables = xp.empty((len(points), 3, class_count), dtype=points.dtype, device=points.device)
    ones = xp.ones_like(points[0])
    for column, parameters in enumerate(zip(*class_parameters, strict=True)):
        class_mean, whitening, distance_means, inverse_stds, bound_direction = parameters
        distances = _compute_axis_distances(points, class_mean, whitening)
        tables[:, 0, column] = distances @ ones
        deviations = _standardize_in_place(distances, distance_means, inverse_stds)
        tables[:, 1, column] = xp.linalg.vecdot(deviations, deviations)
        tables[:, 2, column] = deviations @ bound_direction
    return tables


def _fit_class_gaussian(points: Array, shared_covariance: Array, variance_floor: float) -> tuple[Array, Array, Array]:
    """Return the whitening matrix of one class's centred `points`, and the mean and std of MD along each axis.

    For a small class, the covariance is shrunk towards `shared_covariance`, and the moments towards chi-squared.
    """
    image_count, axis_count = points.shape
    shrinkage = max(0, 1 - image_count / (_MIN_UNSHRUNK_IMAGES_PER_AXIS * axis_count))
    class_weight = 1 - shrinkage
    covariance = (class_weight * points.T) @ points / image_count + shrinkage * shared_covariance
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    variances = eigenvalues[::-1]
    whitening = eigenvectors[:, ::-1] / np.sqrt(np.maximum(variances, variance_floor))

    distances = np.square(points @ whitening)
    distance_means = class_weight * distances.mean(axis=0) + shrinkage
    distance_stds = class_weight * distances.std(axis=0) + shrinkage * _CHI_SQUARED_STD
    distance_stds = np.maximum(distance_stds, _MIN_DISTANCE_STD)
    is_degenerate = variances < variance_floor
    distance_means[is_degenerate] = 1
    distance_stds[is_degenerate] = _CHI_SQUARED_STD
    return whitening.astype(np.float32), distance_means, distance_stds
