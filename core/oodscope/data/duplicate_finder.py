"""The duplicate finder, which serves both the check of one set and the leakage check between sets."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.image_set import ImageSet
from oodscope.numerics.alignment import MAX_COMPARISON_SIDE, compute_duplicate_similarity
from oodscope.numerics.duplicate_candidates import DuplicateCandidate, find_candidates
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_in_parallel
from oodscope.runtime.progress import track_progress

# A parameter of the cache keys of its results. Increase it when a code change alters those results.
FINDER_VERSION = 1


@dataclass(frozen=True)
class DuplicatePair:
    """A query image and its duplicate among the references, as indices into their sets."""

    query_index: int
    reference_index: int
    similarity: float  # in (0, 1]

    @property
    def is_exact(self) -> bool:
        """Whether the two images are identical."""
        return self.similarity == 1


def find_duplicate_pairs(
    queries: ImageSet, query_indices: Array, references: ImageSet, reference_indices: Array
) -> list[DuplicatePair]:
    """Return one duplicate among `reference_indices` for each of `query_indices` that has any, in query order.

    If both sets are one object, the sorted `reference_indices` must include all of `query_indices` or none, and no
    image is paired with itself. A set without pixels has only byte-identical duplicates.
    """
    self_indices = locate_queries(query_indices, reference_indices) if queries is references else None
    matches = _match_hashes(queries.digests[query_indices], references.digests[reference_indices], self_indices)
    has_match = matches >= 0
    identical = zip(query_indices[has_match].tolist(), reference_indices[matches[has_match]].tolist(), strict=True)
    pairs = [DuplicatePair(query_index, reference_index, 1.0) for query_index, reference_index in identical]
    if queries.has_pixels and references.has_pixels and not has_match.all():
        unmatched_self_indices = None if self_indices is None else self_indices[~has_match]
        pairs += _find_by_pixels(
            queries, query_indices[~has_match], references, reference_indices, unmatched_self_indices
        )
    return sorted(pairs, key=lambda pair: pair.query_index)


def locate_queries(query_indices: Array, reference_indices: Array) -> Array | None:
    """Return the index of each query in the sorted `reference_indices`, or None if they do not include the queries."""
    return np.searchsorted(reference_indices, query_indices) if query_indices[0] in reference_indices else None


def _match_hashes(query_hashes: Array, reference_hashes: Array, self_indices: Array | None) -> Array:
    """Return the index of each query's first equal reference hash, or -1 if there is none or it is the query itself."""
    unique_hashes, first_indices = np.unique(reference_hashes, return_index=True)
    insertion_indices = np.searchsorted(unique_hashes, query_hashes).clip(max=len(unique_hashes) - 1)
    matches = np.where(unique_hashes[insertion_indices] == query_hashes, first_indices[insertion_indices], -1)
    return matches if self_indices is None else np.where(matches == self_indices, -1, matches)


def _find_by_pixels(
    queries: ImageSet, query_indices: Array, references: ImageSet, reference_indices: Array, self_indices: Array | None
) -> list[DuplicatePair]:
    def read_field(field: str) -> tuple[Array, Array]:
        return queries.scan.read(field, query_indices), references.scan.read(field, reference_indices)

    # Equal thumbnails are candidates too, since a constant image has no descriptor.
    thumbnail_matches = _match_hashes(*read_field("thumbnail_hash"), self_indices).tolist()
    candidates = [DuplicateCandidate(row, match, 0) for row, match in enumerate(thumbnail_matches) if match >= 0]
    candidates += find_candidates(*read_field("signature"), self_indices)
    candidates_by_query: dict[int, list[DuplicateCandidate]] = {}
    for candidate in dict.fromkeys(candidates):
        candidates_by_query.setdefault(int(query_indices[candidate.query_index]), []).append(candidate)

    def confirm_first_candidate(query_index: int) -> DuplicatePair | None:
        # A JPEG is decoded at no less than twice the requested size.
        query_image = queries.load_image(query_index, MAX_COMPARISON_SIDE // 2)
        for candidate in candidates_by_query[query_index]:
            reference_index = int(reference_indices[candidate.reference_index])
            reference_image = references.load_image(reference_index, MAX_COMPARISON_SIDE // 2)
            if similarity := compute_duplicate_similarity(query_image, reference_image, candidate.orientation):
                return DuplicatePair(query_index, reference_index, similarity)
        return None

    tracked_indices = track_progress(list(candidates_by_query), "Comparing possible duplicates", "images")
    return [pair for pair in map_in_parallel(confirm_first_candidate, tracked_indices) if pair]
