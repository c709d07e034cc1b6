"""Groups of duplicates within one set, and the image to keep from each group."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from oodscope.data import ImageSet
from oodscope.data.duplicate_finder import DuplicatePair, find_duplicate_pairs, locate_queries
from oodscope.data.source import UNLABELED
from oodscope.numerics.neighbors import find_nearest_neighbors
from oodscope.runtime.lazy_array import Array

# For sets without pixels: the largest cosine distance of a duplicate, relative to that between distinct neighbours.
MAX_FEATURE_DISTANCE_RATIO = 0.13
FEATURE_NEIGHBOR_COUNT = 32
LABEL_NEIGHBOR_COUNT = 3
MAX_DISTANCE_SAMPLE_SIZE = 1000

# Called with query indices and sorted reference indices, which include all of the queries or none.
type PairFinder = Callable[[Array, Array], list[DuplicatePair]]


@dataclass(frozen=True)
class DuplicateGroups:
    """The duplicate group of each image in a set.

    Attributes:
        keep_indices: For each image, the index of its group's kept image, which may be itself, shape (n_images,).
        similarities: Each image's similarity to that kept image, in (0, 1], shape (n_images,).
    """

    keep_indices: Array
    similarities: Array


def group_duplicates(images: ImageSet, unit_features: Array) -> DuplicateGroups:
    """Group the duplicates in `images`, keeping the largest image of each group, and on a tie the oldest.

    Every member of a group is compared with the kept image itself, so a chain of small differences, as between the
    frames of a video, does not merge distinct images.
    """
    _, first_indices, content_numbers = np.unique(images.digests, return_index=True, return_inverse=True)
    ranks = _rank_images(images, np.arange(len(images)))
    # Byte-identical images are represented by the best-ranked one.
    best_ranks = np.full(len(first_indices), len(images))
    np.minimum.at(best_ranks, content_numbers, ranks)
    representatives = np.argsort(ranks)[best_ranks]
    distinct_indices = np.sort(representatives)

    def find_by_pixels(query_indices: Array, reference_indices: Array) -> list[DuplicatePair]:
        return find_duplicate_pairs(images, query_indices, images, reference_indices)

    find_pairs: PairFinder = find_by_pixels
    if not images.has_pixels:
        typical_distance = _estimate_neighbor_distance(unit_features[distinct_indices], images.labels[distinct_indices])
        find_pairs = partial(_find_by_features, unit_features, typical_distance)
    groups = _merge_pairs(find_pairs, distinct_indices, ranks)
    representative_indices = representatives[content_numbers]
    return DuplicateGroups(groups.keep_indices[representative_indices], groups.similarities[representative_indices])


def _merge_pairs(find_pairs: PairFinder, indices: Array, ranks: Array) -> DuplicateGroups:
    """Assign each of the sorted `indices` to a kept image of which it is a confirmed duplicate, or keep it."""
    keep_indices = np.arange(len(ranks))
    similarities = np.ones(len(ranks))
    while len(indices):
        pairs = _eliminate_duplicates(find_pairs, indices, ranks)
        kept_indices = np.setdiff1d(indices, list(pairs))
        # An image whose duplicate was eliminated too is compared with the kept images.
        orphan_indices = np.array(sorted(index for index, pair in pairs.items() if pair.reference_index in pairs), int)
        confirmed_pairs = [pair for pair in pairs.values() if pair.reference_index not in pairs]
        if len(orphan_indices):
            confirmed_pairs += find_pairs(orphan_indices, kept_indices)
        for pair in confirmed_pairs:
            keep_indices[pair.query_index] = pair.reference_index
            similarities[pair.query_index] = pair.similarity
        indices = orphan_indices[keep_indices[orphan_indices] == orphan_indices]
    return DuplicateGroups(keep_indices, similarities)


def _eliminate_duplicates(find_pairs: PairFinder, indices: Array, ranks: Array) -> dict[int, DuplicatePair]:
    """Eliminate the worse-ranked image of each duplicate pair, and return the pairs by eliminated index.

    A search finds one duplicate per query, so the preferred images are searched again until none has a duplicate.
    """
    eliminated: dict[int, DuplicatePair] = {}
    query_indices = indices
    while len(query_indices):
        preferred_indices = []
        for pair in find_pairs(query_indices, indices):
            preferred_index, duplicate_index = sorted((pair.query_index, pair.reference_index), key=ranks.__getitem__)
            eliminated[duplicate_index] = DuplicatePair(duplicate_index, preferred_index, pair.similarity)
            preferred_indices.append(preferred_index)
        indices = np.setdiff1d(indices, list(eliminated))
        query_indices = indices[np.isin(indices, preferred_indices)]
    return eliminated


def resolve_label_conflicts(
    groups: DuplicateGroups, images: ImageSet, unit_features: Array, label_error_probabilities: Array
) -> DuplicateGroups:
    """In each group with several labels, keep an image whose label is the least likely to be wrong."""
    keep_indices = groups.keep_indices.copy()
    similarities = groups.similarities.copy()
    labels = images.labels
    for kept_index in np.unique(keep_indices[labels != labels[keep_indices]]):
        is_member = groups.keep_indices == kept_index
        costs = {}
        for label in np.unique(labels[is_member]):
            has_label = labels == label
            # Similarity to the class breaks ties, as when the set is too small to estimate probabilities.
            nearest_products = np.sort(unit_features[has_label & ~is_member] @ unit_features[kept_index])
            support = nearest_products[-LABEL_NEIGHBOR_COUNT:].mean() if len(nearest_products) else -1
            costs[label] = (label == UNLABELED, label_error_probabilities[has_label & is_member].mean(), -support)
        best_label = min(costs, key=costs.__getitem__)
        eligible_indices = np.flatnonzero(is_member & (labels == best_label))
        best_index = eligible_indices[_rank_images(images, eligible_indices).argmin()]
        keep_indices[is_member] = best_index
        similarities[is_member] = np.minimum(similarities[is_member], similarities[best_index])
    return DuplicateGroups(keep_indices, similarities)


def _rank_images(images: ImageSet, indices: Array) -> Array:
    """Return the rank of each of `indices`, from 0: the largest image first, and then the oldest file."""
    if not images.has_pixels:
        return np.arange(len(indices))
    areas = images.scan.read("size", indices).astype(int).prod(axis=1)
    paths = [images.source.get_path(row) for row in images.source_rows[indices].tolist()]
    modification_times = {path: path.stat().st_mtime_ns for path in set(paths)}
    image_times = np.array([modification_times[path] for path in paths])
    order = np.lexsort((image_times, -areas))
    return np.argsort(order)


def _estimate_neighbor_distance(unit_features: Array, labels: Array) -> float:
    """Return the median cosine distance from an image to its nearest neighbour that is not a duplicate.

    An image's duplicates are its neighbours before the last large gap in distance. A gap is ignored if the neighbour
    after it has another label, since a small, tight class also ends in a gap.
    """
    image_count = len(unit_features)
    if image_count < 3:
        return 0.0
    sample = np.random.default_rng(0).permutation(image_count)[:MAX_DISTANCE_SAMPLE_SIZE]
    k = min(FEATURE_NEIGHBOR_COUNT, image_count - 1)
    graph = find_nearest_neighbors(unit_features[sample], unit_features, k, sample)
    is_after_gap = graph.distances[:, :-1] < MAX_FEATURE_DISTANCE_RATIO * graph.distances[:, 1:]
    is_after_gap &= labels[graph.indices[:, 1:]] == labels[sample, None]
    columns = (is_after_gap * np.arange(1, graph.distances.shape[1])).max(axis=1)
    return float(np.median(graph.distances[np.arange(len(sample)), columns]))


def _find_by_features(
    unit_features: Array, typical_distance: float, query_indices: Array, reference_indices: Array
) -> list[DuplicatePair]:
    """Pair each query with its nearest reference, if that is much closer than `typical_distance`."""
    self_indices = locate_queries(query_indices, reference_indices)
    if not typical_distance or (self_indices is not None and len(reference_indices) == 1):
        return []
    graph = find_nearest_neighbors(unit_features[query_indices], unit_features[reference_indices], 1, self_indices)
    ratios = graph.distances[:, 0] / typical_distance
    neighbor_indices = reference_indices[graph.indices[:, 0]]
    return [
        DuplicatePair(int(query_indices[row]), int(neighbor_indices[row]), 1 - float(ratios[row]))
        for row in np.flatnonzero(ratios < MAX_FEATURE_DISTANCE_RATIO)
    ]
