"""Near-duplicate groups, such as the frames of a video or a burst of photos, by single-linkage clustering.

Two images are linked if their distance is within a radius. For independent images, the nearest image outside a cluster
is just beyond the radius, whatever the radius is. For near duplicates, some radius leaves a gap around each cluster.
"""

from collections.abc import Sequence

import numpy as np

from oodscope.numerics.neighbors.cosine import compute_cosine_distances, find_nearest_neighbors
from oodscope.runtime.lazy_array import Array

NEIGHBOR_COUNT = 10
# A group is separated if its distance to all other images exceeds this multiple of the radius.
MIN_SEPARATION_RATIO = 1.6
MIN_PIXEL_ONLY_SEPARATION_RATIO = 2.5  # pixels without features are weaker evidence
MAX_GROUP_FRACTION = 1 / 8  # a cluster with a larger fraction of the images is a class, not a near-duplicate group
MIN_NEAR_DUPLICATE_FRACTION = 0.25  # the fraction of images that must be in separated groups of two or more
_SEPARATION_SAMPLE_SIZE = 256
_RADIUS_COUNT = 32
_PIXEL_DISTANCE_WEIGHT = 1 / 3
_MIN_DISTANCE = 1e-5


def find_near_duplicate_groups(pixels: Array, features: Array | None = None) -> Array:
    """Return a group ID for each image, shape (n_images,). If near duplicates are rare, every ID is distinct.

    `pixels` and `features` have one unit-norm row per image. The distance is a weighted geometric mean of their cosine
    distances: features are robust to camera motion, and pixels prevent a compact class from forming one group.
    """
    image_count = len(pixels)
    image_indices = np.arange(image_count)
    if image_count <= NEIGHBOR_COUNT:
        return image_indices
    representations = [pixels] if features is None else [pixels, features]
    min_separation_ratio = MIN_PIXEL_ONLY_SEPARATION_RATIO if features is None else MIN_SEPARATION_RATIO

    graphs = [find_nearest_neighbors(vectors, vectors, NEIGHBOR_COUNT, image_indices) for vectors in representations]
    neighbor_indices = np.hstack([graph.indices for graph in graphs])
    neighbor_distances = _combine_distances(
        [compute_cosine_distances(vectors, vectors, neighbor_indices) for vectors in representations]
    )
    sample_indices = np.random.default_rng(0).permutation(image_count)[:_SEPARATION_SAMPLE_SIZE]
    sample_distances = _combine_distances([1 - vectors[sample_indices] @ vectors.T for vectors in representations])

    def cluster_images(radius: float) -> tuple[Array, float]:
        """Return the group IDs at `radius`, and the fraction of sampled images that are in a separated group."""
        group_ids = label_connected_components(neighbor_indices, neighbor_distances <= radius)
        group_sizes = np.bincount(group_ids)[group_ids[sample_indices]]
        has_valid_size = (group_sizes > 1) & (group_sizes <= MAX_GROUP_FRACTION * image_count)
        is_in_other_group = group_ids[sample_indices, None] != group_ids
        other_group_distances = sample_distances.min(axis=1, where=is_in_other_group, initial=np.inf)
        is_separated = other_group_distances > min_separation_ratio * radius
        return group_ids, float(np.mean(has_valid_size & is_separated))

    min_radius = np.quantile(neighbor_distances.min(axis=1), MIN_NEAR_DUPLICATE_FRACTION)
    radii = np.geomspace(min_radius, neighbor_distances.max(), _RADIUS_COUNT)
    clusterings = [cluster_images(radius) for radius in radii]
    best_fraction = max(fraction for _, fraction in clusterings)
    if best_fraction <= MIN_NEAR_DUPLICATE_FRACTION:
        return image_indices
    # Use the largest radius that still leaves a gap, because splitting a group does more harm than merging two.
    acceptable_group_ids = [group_ids for group_ids, fraction in clusterings if fraction >= best_fraction / 3]
    group_ids = acceptable_group_ids[-1]

    # If many frames are almost identical, they fill each other's neighbour lists, so a group may be a fragment
    # of a larger one. Clustering one representative of each group merges the fragments.
    _, representative_indices = np.unique(group_ids, return_index=True)
    representative_features = None if features is None else features[representative_indices]
    merged_group_ids = find_near_duplicate_groups(pixels[representative_indices], representative_features)
    return merged_group_ids[group_ids]


def label_connected_components(neighbor_indices: Array, is_linked: Array) -> Array:
    """Return each image's component ID in the undirected graph of the `neighbor_indices` where `is_linked` is true.

    Both arguments have shape (n_images, k).
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    image_count = len(neighbor_indices)
    rows, columns = np.nonzero(is_linked)
    edges = rows, neighbor_indices[rows, columns]
    adjacency = coo_array((np.ones(len(rows)), edges), (image_count, image_count))
    _, component_ids = connected_components(adjacency, directed=False)
    return component_ids


def ungroup_single_group_classes(group_ids: Array, labels: Array) -> Array:
    """Return `group_ids` with a distinct negative ID for each image of a class that consists of only one group.

    New images of such a class, for example a product on a turntable, will be near duplicates of its training images
    too, so splitting that group is not leakage.
    """
    _, class_indices = np.unique(labels, return_inverse=True)
    class_group_pairs = np.unique(np.column_stack([class_indices, group_ids]), axis=0)
    groups_per_class = np.bincount(class_group_pairs[:, 0])
    singleton_ids = -1 - np.arange(len(labels))
    return np.where(groups_per_class[class_indices] == 1, singleton_ids, group_ids)


def _combine_distances(distances: Sequence[Array]) -> Array:
    """Return the weighted geometric mean of `distances`: the pixel distances, then optionally the feature distances."""
    pixel_distances = np.maximum(distances[0], _MIN_DISTANCE)
    feature_distances = np.maximum(distances[-1], _MIN_DISTANCE)
    return pixel_distances**_PIXEL_DISTANCE_WEIGHT * feature_distances ** (1 - _PIXEL_DISTANCE_WEIGHT)
