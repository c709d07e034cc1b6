"""The two-dimensional UMAP projection, from a precomputed neighbour graph and a PCA initialisation."""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np

from oodscope.numerics.gaussian import compute_second_moment
from oodscope.numerics.neighbors import (
    append_norm_column,
    compute_cosine_distances,
    find_euclidean_neighbors,
    find_nearest_neighbors,
)
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.worker import WorkerProcess

UMAP_NEIGHBOR_COUNT = 15
MAX_UMAP_SAMPLE_SIZE = 30_000
_INTERPOLATION_NEIGHBOR_COUNT = 3
_MAX_INITIAL_COORDINATE = 10
_INITIAL_JITTER_STD = 1e-3
_WORKER_IDLE_TIMEOUT_SECONDS = 120


def compute_umap_projection(unit_features: Array, get_neighbor_indices: Callable[[], Array]) -> Array:
    """Return the UMAP coordinates of the L2-normalised `unit_features`, shape (n_images, 2).

    `get_neighbor_indices` returns each image's nearest neighbours, excluding the image itself. Above
    `MAX_UMAP_SAMPLE_SIZE` images it is not called: UMAP embeds a random sample, and every other image is interpolated
    from its nearest neighbours in that sample.
    """
    image_count = len(unit_features)
    if image_count <= MAX_UMAP_SAMPLE_SIZE:
        return _embed_graph(np.asarray(unit_features), get_neighbor_indices())

    rng = np.random.default_rng(0)
    sample_indices = np.sort(rng.choice(image_count, MAX_UMAP_SAMPLE_SIZE, replace=False))
    sample = unit_features[sample_indices]
    sample_graph = find_nearest_neighbors(sample, sample, UMAP_NEIGHBOR_COUNT, np.arange(MAX_UMAP_SAMPLE_SIZE))
    sample_points = _embed_graph(sample, sample_graph.indices)

    # Unlike a mean, a median does not fall between two clusters.
    nearest_indices = find_nearest_neighbors(unit_features, sample, _INTERPOLATION_NEIGHBOR_COUNT).indices
    points = np.median(sample_points[nearest_indices], axis=1)
    # Jitter on the scale of the sample's spacing separates images that have the same neighbours.
    neighbor_offsets = sample_points[sample_graph.indices] - sample_points[:, None]
    spacings = np.linalg.norm(neighbor_offsets, axis=2).min(axis=1)
    points += np.median(spacings) * rng.standard_normal((image_count, 2), np.float32)
    points[sample_indices] = sample_points
    return points


def warm_up_umap() -> None:
    """Start a tiny projection in the background, because UMAP's first call spends many seconds on JIT compilation."""
    points = np.random.default_rng(0).random((2 * UMAP_NEIGHBOR_COUNT, 2), np.float32)
    graph = find_euclidean_neighbors(points, append_norm_column(points), UMAP_NEIGHBOR_COUNT)
    _get_worker().submit(_run_umap, points, graph.indices, graph.distances)


def _embed_graph(unit_features: Array, neighbor_indices: Array) -> Array:
    """Return UMAP's layout of the graph `neighbor_indices`, or the PCA layout if there are too few images."""
    initial_layout = _compute_pca_layout(unit_features)
    if len(unit_features) <= UMAP_NEIGHBOR_COUNT:
        return initial_layout
    # UMAP expects each image to be its own first neighbour.
    self_indices = np.arange(len(unit_features))
    indices = np.column_stack([self_indices, neighbor_indices[:, : UMAP_NEIGHBOR_COUNT - 1]]).astype(np.int32)
    distances = compute_cosine_distances(unit_features, unit_features, indices)
    distances[:, 0] = 0
    return _get_worker().call(_run_umap, initial_layout, indices, distances)


@cache
def _get_worker() -> WorkerProcess:
    return WorkerProcess("computes the UMAP projection", idle_seconds=_WORKER_IDLE_TIMEOUT_SECONDS)


def _compute_pca_layout(features: Array) -> Array:
    """Return the first two principal components of `features`, rescaled and jittered, shape (n_images, 2)."""
    mean = features.mean(axis=0, dtype=np.float64)
    covariance = compute_second_moment(lambda block: features[block] - mean, len(features))
    _, eigenvectors = np.linalg.eigh(covariance)
    axis_indices = [0, min(1, len(mean) - 1)]  # one-dimensional features use their only axis twice
    axes = eigenvectors[:, ::-1][:, axis_indices].astype(np.float32)
    layout = features @ axes - mean @ axes
    layout *= _MAX_INITIAL_COORDINATE / max(np.abs(layout).max(), 1e-12)
    # Without jitter, identical images would start at the same point and never separate.
    jitter = np.random.default_rng(0).normal(0, _INITIAL_JITTER_STD, layout.shape)
    return (layout + jitter).astype(np.float32)


def _run_umap(initial_layout: Array, neighbor_indices: Array, neighbor_distances: Array) -> Array:
    from umap import UMAP

    with warnings.catch_warnings():
        # UMAP warns that a precomputed graph disables `transform`.
        warnings.simplefilter("ignore", UserWarning)
        reducer = UMAP(
            UMAP_NEIGHBOR_COUNT,
            init=initial_layout,
            precomputed_knn=(neighbor_indices, neighbor_distances),
            force_approximation_algorithm=True,
            n_epochs=200,
            optimizer="adam",  # the default optimiser uses only one core when it is seeded
            negative_selection_range=1.0,  # repulsion from all points preserves neighbourhoods better
            random_state=0,
        )
        return np.nan_to_num(reducer.fit_transform(initial_layout))
