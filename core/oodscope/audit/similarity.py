"""Similarity between images, and the grouping of similar images by Ward's hierarchical clustering."""

from itertools import batched

import numpy as np

from oodscope.data import ImageSet
from oodscope.detectors import scoring
from oodscope.detectors.fused.fused import Fused
from oodscope.experiment import Run
from oodscope.runtime.lazy_array import Array

MIN_GROUP_SIZE = 3
MIN_MERGE_SIMILARITY = 0.1  # the mean cosine similarity between two clusters
MAX_SEPARATION_RATIO = 4  # the distance between two clusters / the diameter of the larger one

# The row indices of a group, and whether they were grouped by similarity.
type Group = tuple[list[int], bool]


def compute_similarity_vectors(run: Run, images: ImageSet, indices: Array | None = None) -> Array:
    """Return the whitened unit vectors of the `images` at `indices` (default: all), shape (n_images, n_features)."""
    fused = scoring.fit_detector(Fused(), run.reference)
    return fused.spaces.compute_search_vectors(run.get_outputs(images), indices)


def group_by_similarity(unit_vectors: Array, max_group_size: int) -> list[Group]:
    """Partition the rows of `unit_vectors` into groups of at most `max_group_size`, ordered by their first rows.

    The rows of clusters smaller than `MIN_GROUP_SIZE` are grouped sequentially.
    """
    if len(unit_vectors) < MIN_GROUP_SIZE:
        return group_sequentially(len(unit_vectors), max_group_size)
    groups: list[Group] = []
    leftover_rows = []
    for rows in _cut_ward_tree(unit_vectors @ unit_vectors.T, max_group_size):
        if len(rows) >= MIN_GROUP_SIZE:
            groups.append((sorted(rows), True))
        else:
            leftover_rows += rows
    groups += [(list(rows), False) for rows in batched(sorted(leftover_rows), max_group_size, strict=False)]
    return sorted(groups)


def group_sequentially(row_count: int, max_group_size: int) -> list[Group]:
    """Partition `row_count` rows into consecutive groups of at most `max_group_size`."""
    return [(list(rows), False) for rows in batched(range(row_count), max_group_size, strict=False)]


def _cut_ward_tree(similarities: Array, max_size: int) -> list[list[int]]:
    """Split Ward's tree until each subtree's children pass `_can_merge`, then merge adjacent clusters that pass."""
    from scipy.cluster.hierarchy import linkage, to_tree
    from scipy.spatial.distance import squareform

    distances = np.sqrt(np.maximum(1 - similarities, 0))
    root = to_tree(linkage(squareform(distances, checks=False), "ward"))
    clusters: list[list[int]] = []
    stack = [root]
    while stack:
        node = stack.pop()
        if not node.is_leaf() and not _can_merge(node.left.pre_order(), node.right.pre_order(), similarities, max_size):
            stack += [node.left, node.right]
            continue
        rows = node.pre_order()
        if clusters and _can_merge(clusters[-1], rows, similarities, max_size):
            clusters[-1] += rows
        else:
            clusters.append(rows)
    return clusters


def _can_merge(first_rows: list[int], second_rows: list[int], similarities: Array, max_size: int) -> bool:
    """Return whether the union of two clusters is small and homogeneous enough to be one group."""
    if len(first_rows) + len(second_rows) > max_size:
        return False
    mean_similarity = similarities[np.ix_(first_rows, second_rows)].mean()
    larger_rows = max(first_rows, second_rows, key=len)
    if len(larger_rows) >= MIN_GROUP_SIZE:
        diameter = 1 - similarities[np.ix_(larger_rows, larger_rows)].min()
        if 1 - mean_similarity > MAX_SEPARATION_RATIO * diameter + 0.01:
            return False
    return bool(mean_similarity >= MIN_MERGE_SIMILARITY)
