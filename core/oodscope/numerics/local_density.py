"""A transductive score component: images of a novel class are closer to each other than to the training images.

No function here knows which images of the pool belong to the `id` set. An ID image is therefore scored in the same way
in either set of the pool, which keeps conformal p-values valid.
"""

import numpy as np

from oodscope.numerics.neighbors import NeighborGraph
from oodscope.numerics.neighbors.near_duplicates import label_connected_components
from oodscope.runtime.lazy_array import Array

POOL_NEIGHBOR_COUNT = 5  # neighbours per image, each from a different near-duplicate group
SEARCH_NEIGHBOR_COUNT = 40  # enough to reach POOL_NEIGHBOR_COUNT other groups even if every group has six images
# Two images are near duplicates if their distance is at most this fraction of each one's distance to the training set.
MAX_NEAR_DUPLICATE_DISTANCE_RATIO = 0.55

# The gate weight multiplies the boost of the entire pool. It rises from 0 to 1 as the mean density z-score of the
# highest-scoring images crosses this range.
_GATE_Z_SCORE_RANGE = (0.4, 1.5)
_GATE_POOL_FRACTION = 0.1  # the fraction of the pool that counts as highest-scoring
_BOOST_WEIGHT = 0.8
_DISTANCE_OFFSET = 0.01  # added to both distances of a ratio
_MAD_TO_STD = 1.4826  # for a normal distribution
_MIN_ROBUST_STD = 0.02


def group_near_duplicates(pool_graph: NeighborGraph, train_distances: Array) -> Array:
    """Return a near-duplicate group ID for each image of `pool_graph`, shape (n_images,).

    `train_distances`, shape (n_images,), is each image's typical distance to its nearest training images.
    """
    pair_train_distances = np.minimum(train_distances[:, None], train_distances[pool_graph.indices])
    is_near_duplicate = pool_graph.distances <= MAX_NEAR_DUPLICATE_DISTANCE_RATIO * pair_train_distances
    return label_connected_components(pool_graph.indices, is_near_duplicate)


def select_distinct_neighbors(pool_graph: NeighborGraph, group_ids: Array) -> tuple[NeighborGraph, Array]:
    """Select each image's `POOL_NEIGHBOR_COUNT` nearest neighbours, at most one per group and none from its own.

    Returns:
        The graph of those neighbours, and a mask of the images for which `pool_graph` contains enough of them.
    """
    rows = np.arange(len(group_ids))
    neighbor_group_ids = group_ids[pool_graph.indices]
    is_eligible = neighbor_group_ids != group_ids[:, None]
    selected_columns = []
    for _ in range(POOL_NEIGHBOR_COUNT):
        has_enough_neighbors = is_eligible.any(axis=1)
        nearest_columns = is_eligible.argmax(axis=1)
        selected_columns.append(nearest_columns)
        is_eligible &= neighbor_group_ids != neighbor_group_ids[rows, nearest_columns, None]
    selection = rows[:, None], np.column_stack(selected_columns)
    return NeighborGraph(pool_graph.indices[selection], pool_graph.distances[selection]), has_enough_neighbors


def compute_density_boost(scores: Array, pool_graph: NeighborGraph, train_distances: Array, train_size: int) -> Array:
    """Return the non-negative term to add to each score for its local density ratio, shape (n_images,).

    Args:
        scores: Inductive OOD scores of the pool in standard deviations, shape (n_images,).
        pool_graph: Each image's nearest neighbours within the pool.
        train_distances: Ascending distances to the nearest training images, shape (n_images, k), in the same space
            as `pool_graph`.
        train_size: The number of training images.
    """
    if len(scores) <= POOL_NEIGHBOR_COUNT:
        return np.zeros(len(scores))
    group_ids = group_near_duplicates(pool_graph, train_distances[:, :POOL_NEIGHBOR_COUNT].mean(axis=1))
    neighbors, is_valid = select_distinct_neighbors(pool_graph, group_ids)
    if not is_valid.any():
        return np.zeros(len(scores))

    # Both neighbourhoods cover the same fraction of their set, so the density ratio of an ID image is near 1.
    group_count = group_ids.max() + 1
    train_neighbor_count = max(1, round(POOL_NEIGHBOR_COUNT * train_size / group_count))
    mean_train_distances = train_distances[:, :train_neighbor_count].mean(axis=1, dtype=float)
    mean_pool_distances = neighbors.distances.mean(axis=1, dtype=float)
    density_ratios = (mean_train_distances + _DISTANCE_OFFSET) / (mean_pool_distances + _DISTANCE_OFFSET)
    density_z_scores = _compute_robust_z_scores(np.log(density_ratios), is_valid)
    mean_neighbor_scores = (scores + density_z_scores)[neighbors.indices].mean(axis=1)
    neighbor_z_scores = _compute_robust_z_scores(mean_neighbor_scores, is_valid)
    combined_z_scores = _compute_robust_z_scores(density_z_scores + neighbor_z_scores, is_valid)

    # If the highest-scoring images have ordinary density ratios, they are isolated outliers and the ratio is noise.
    score_threshold = np.quantile(scores[is_valid], 1 - _GATE_POOL_FRACTION)
    has_high_score = is_valid & (scores >= score_threshold)
    gate_weight = np.interp(density_z_scores[has_high_score].mean(), _GATE_Z_SCORE_RANGE, [0, 1])
    return _BOOST_WEIGHT * gate_weight * np.maximum(combined_z_scores, 0)


def _compute_robust_z_scores(values: Array, is_valid: Array) -> Array:
    """Standardise `values` by median and MAD, which a minority of outliers barely changes. Invalid entries get 0."""
    valid_values = values[is_valid]
    median = np.median(valid_values)
    median_absolute_deviation = np.median(np.abs(valid_values - median))
    robust_std = max(_MAD_TO_STD * median_absolute_deviation, _MIN_ROBUST_STD)
    return np.where(is_valid, (values - median) / robust_std, 0)
