"""Detection of novel classes: clusters of high-scoring images that are closer to each other than to `train`."""

import math

import numpy as np

from oodscope.audit.added_classes import estimate_added_class_mix
from oodscope.audit.similarity import compute_similarity_vectors
from oodscope.data import ImageSet
from oodscope.data.outputs import normalize_rows
from oodscope.experiment import Pool
from oodscope.numerics import local_density
from oodscope.numerics.neighbors import find_nearest_neighbors
from oodscope.runtime.lazy_array import Array

MAX_MEMBER_P_VALUE = 0.25
MAX_MEDIAN_P_VALUE = 0.15  # of a cluster's members
MAX_CLUSTERED_IMAGE_COUNT = 2000  # further images can only join an existing cluster
NEIGHBOR_COUNT = 4
# The minimum size of a cluster is a fifth of the audit set, clipped to this range.
MIN_CLUSTER_SIZE = NEIGHBOR_COUNT + 2
SUFFICIENT_CLUSTER_SIZE = 10
# A training class can be this many times as frequent among the clustered images as in `train`, and form no cluster.
TOLERATED_CLASS_RATIO = 8
# In backbone features, the neighbour distance within a cluster must not exceed the larger of these two multiples.
MAX_ID_DISTANCE_RATIO = 2.1  # of the ID images' distance from `train`
MAX_TRAIN_DISTANCE_RATIO = 0.75  # of the cluster's own distance from `train`
MAX_TRAIN_SAMPLE_SIZE = 20_000  # training images that are searched
MOMENT_SAMPLE_SIZE = 500  # images from which a mean or a variance is estimated
PRINCIPAL_COMPONENT_COUNT = 4


def find_novel_clusters(
    pool: Pool, candidate_indices: Array, p_values: Array, is_outlier: Array, max_class_ratio: float
) -> list[Array]:
    """Return the audit set indices of each novel cluster, largest cluster first and most central image first.

    Args:
        pool: The pool of the audit set.
        candidate_indices: Indices of the audit images that may be clustered.
        p_values: Conformal p-values, shape (n_audit_images,).
        is_outlier: Shape (n_audit_images,). Near duplicates are excluded from each other's neighbours, except where
            this is True.
        max_class_ratio: The largest ratio of a training class's frequency in the audit set to its frequency in `id`.
    """
    min_cluster_size = int(np.clip(len(candidate_indices) // 5, MIN_CLUSTER_SIZE, SUFFICIENT_CLUSTER_SIZE))
    candidate_p_values = p_values[candidate_indices]
    eligible_count = int((candidate_p_values <= MAX_MEMBER_P_VALUE).sum())
    if eligible_count < min_cluster_size:
        return []
    eligible_indices = candidate_indices[np.argsort(candidate_p_values, stable=True)][:eligible_count]
    clustered_indices = eligible_indices[:MAX_CLUSTERED_IMAGE_COUNT]
    remaining_indices = eligible_indices[MAX_CLUSTERED_IMAGE_COUNT:]
    train_indices = pool.train_set.sample_indices(MAX_TRAIN_SAMPLE_SIZE)
    train_vectors = compute_similarity_vectors(pool.run, pool.train_set, train_indices)
    vectors = np.asarray(compute_similarity_vectors(pool.run, pool.target_set, clustered_indices))

    # These neighbour counts make an over-represented training class about as dense in the audit set as in `train`.
    label_shift_factor = max(1, max_class_ratio * MAX_MEMBER_P_VALUE * len(candidate_indices) / eligible_count)
    density_ratio = TOLERATED_CLASS_RATIO * label_shift_factor * len(vectors) / len(train_indices)
    audit_k = math.ceil(NEIGHBOR_COUNT * np.clip(density_ratio, 1, len(vectors) / 20 + 1))
    train_k = round(NEIGHBOR_COUNT / np.clip(density_ratio, 0.1, 1))
    train_distances = _compute_knn_distances(vectors, train_vectors, train_k)

    def is_in_cluster(query_vectors: Array, member_vectors: Array) -> Array:
        cluster_distances = _compute_knn_distances(query_vectors, member_vectors, audit_k)
        return cluster_distances < _compute_knn_distances(query_vectors, train_vectors, train_k)

    mix = estimate_added_class_mix(pool)
    clusters = []
    for member_rows in _find_dense_components(vectors, train_distances, is_outlier[clustered_indices], audit_k):
        member_vectors = vectors[member_rows]
        centrality_order = np.argsort(-member_vectors @ member_vectors.mean(axis=0))
        indices = clustered_indices[member_rows[centrality_order]]
        is_significant = len(indices) >= min_cluster_size and np.median(p_values[indices]) <= MAX_MEDIAN_P_VALUE
        if not is_significant or not _is_compact(pool, indices, train_indices):
            continue
        if mix:
            # The few training images of an added class can miss a whole mode of it, which then forms a cluster. Its
            # calibration images fall into such a cluster, and into no novel one, so they estimate its ID count.
            added_vectors = compute_similarity_vectors(pool.run, pool.id_set, np.flatnonzero(mix.is_added))
            added_count = mix.audit_fraction * len(candidate_indices)
            known_count = added_count * is_in_cluster(added_vectors, member_vectors).mean()
            if len(indices) - known_count < min_cluster_size:
                continue
        if len(remaining_indices):
            remaining_vectors = compute_similarity_vectors(pool.run, pool.target_set, remaining_indices)
            is_member = is_in_cluster(remaining_vectors, member_vectors)
            indices = np.r_[indices, remaining_indices[is_member]]
            remaining_indices = remaining_indices[~is_member]
        clusters.append(indices)
    return sorted(clusters, key=len, reverse=True)


def select_similar_outliers(pool: Pool, outlier_indices: Array) -> Array:
    """Return those `outlier_indices` of the audit set that are in a group of `MIN_CLUSTER_SIZE` or more similar images.

    Similar images are close in backbone features, relative to their distance from `train`.
    """
    if len(outlier_indices) < MIN_CLUSTER_SIZE:
        return outlier_indices[:0]
    outlier_indices = outlier_indices[:MAX_CLUSTERED_IMAGE_COUNT]
    features = _get_backbone_features(pool, pool.target_set, outlier_indices)
    train_features = _get_backbone_features(pool, pool.train_set, pool.train_set.sample_indices(MAX_TRAIN_SAMPLE_SIZE))
    train_distances = _compute_knn_distances(features, train_features, NEIGHBOR_COUNT)
    neighbors = find_nearest_neighbors(features, features, MIN_CLUSTER_SIZE - 1, np.arange(len(features)))
    groups = local_density.group_near_duplicates(neighbors, train_distances)
    return outlier_indices[np.bincount(groups)[groups] >= MIN_CLUSTER_SIZE]


def compute_variance_ratio(pool: Pool) -> float:
    """Return the audit set's variance along the top principal components of `train`, divided by that of `id`."""
    train_features, id_features, audit_features = (
        _get_backbone_features(pool, images, images.sample_indices(MOMENT_SAMPLE_SIZE))
        for images in (pool.train_set, pool.id_set, pool.target_set)
    )
    decomposition = np.linalg.svd(train_features - train_features.mean(axis=0), full_matrices=False)
    components = decomposition.Vh[:PRINCIPAL_COMPONENT_COUNT].T
    audit_variance = (audit_features @ components).var(axis=0).sum()
    id_variance = (id_features @ components).var(axis=0).sum()
    return float(audit_variance / max(id_variance, 1e-12))


def _find_dense_components(vectors: Array, train_distances: Array, is_outlier: Array, k: int) -> list[Array]:
    """Return the rows of each connected component of the k-NN graph on the dense core of the unit `vectors`."""
    from scipy.sparse.csgraph import connected_components

    rows = np.arange(len(vectors))
    neighbors = find_nearest_neighbors(vectors, vectors, min(local_density.SEARCH_NEIGHBOR_COUNT, len(rows) - 1), rows)
    # A distinct negative number puts each outlier in a near-duplicate group of its own.
    groups = np.where(is_outlier, -1 - rows, local_density.group_near_duplicates(neighbors, train_distances))
    distances = np.where(groups[:, None] == groups, np.inf, 1 - vectors @ vectors.T)
    core_rows = _find_dense_core(distances, train_distances, k)
    if not len(core_rows):
        return []
    core_distances = distances[np.ix_(core_rows, core_rows)]
    kth_distances = np.sort(core_distances, axis=1)[:, [k - 1]]
    component_count, components = connected_components(core_distances <= kth_distances, directed=False)
    return [core_rows[components == component] for component in range(component_count)]


def _find_dense_core(distances: Array, max_distances: Array, k: int) -> Array:
    """Return the largest set of rows in which each row's mean distance to its `k` nearest is below `max_distances`."""
    core_rows = np.arange(len(max_distances))
    while len(core_rows) > k:
        core_distances = distances[np.ix_(core_rows, core_rows)]
        knn_distances = np.partition(core_distances, k, axis=1)[:, :k].mean(axis=1)
        is_dense = knn_distances < max_distances[core_rows]
        if is_dense.all():
            return core_rows
        core_rows = core_rows[is_dense]
    return core_rows[:0]


def _is_compact(pool: Pool, member_indices: Array, train_indices: Array) -> bool:
    """Return whether the audit images at `member_indices` are also close to each other in backbone features.

    Whitening amplifies the directions in which `train` has no variance, so it brings unrelated outliers together.
    """
    member_features = _get_backbone_features(pool, pool.target_set, member_indices)
    train_features = _get_backbone_features(pool, pool.train_set, train_indices)
    id_features = _get_backbone_features(pool, pool.id_set, pool.id_set.sample_indices(MOMENT_SAMPLE_SIZE))
    self_indices = np.arange(len(member_features))
    neighbors = find_nearest_neighbors(member_features, member_features, NEIGHBOR_COUNT, self_indices)
    id_distance = _compute_knn_distances(id_features, train_features, NEIGHBOR_COUNT).mean()
    train_distance = _compute_knn_distances(member_features, train_features, NEIGHBOR_COUNT).mean()
    max_distance = max(MAX_ID_DISTANCE_RATIO * id_distance, MAX_TRAIN_DISTANCE_RATIO * train_distance)
    return bool(neighbors.distances.mean() <= max_distance)


def _get_backbone_features(pool: Pool, images: ImageSet, indices: Array) -> Array:
    """Return the unit-length backbone features of the `images` at `indices`."""
    return normalize_rows(pool.run.get_outputs(images).backbone_features[indices])


def _compute_knn_distances(queries: Array, references: Array, k: int) -> Array:
    """Return each query's mean cosine distance to its `k` nearest `references`."""
    return find_nearest_neighbors(queries, references, min(k, len(references))).distances.mean(axis=1)
