"""Candidate duplicate pairs from 16 × 16 greyscale thumbnails, so that few pairs need their pixels compared."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from oodscope.numerics.alignment import ORIENTATIONS, orient_image
from oodscope.numerics.neighbors import find_largest_products
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks

THUMBNAIL_SIDE = 16
FREQUENCY_COUNT = 8  # DCT frequencies along each axis
NEIGHBOR_COUNT = 32
MAX_CANDIDATES_PER_QUERY = 3
# A neighbour is a candidate if its descriptor distance is below MAX_ABSOLUTE_DISTANCE, or below MAX_DISTANCE_RATIO
# times the median distance of the query's neighbours.
MAX_ABSOLUTE_DISTANCE = 0.005
MAX_DISTANCE_RATIO = 0.3
_MIN_DESCRIPTOR_NORM = 0.1
# Each warp is (zoom, rotation in degrees, x shift, y shift), with shifts in thumbnail pixels.
_WARPS = (
    *((zoom, 0, 0, 0) for zoom in (1, 0.85, 0.92, 1.08, 1.17)),
    *((1, degrees, 0, 0) for degrees in (-10, -5, 5, 10)),
    *((zoom, 0, x, y) for zoom in (0.92, 1.08) for x in (-0.6, 0.6) for y in (-0.6, 0.6)),
)


@dataclass(frozen=True)
class DuplicateCandidate:
    """A pair of images whose thumbnails are similar enough for a pixel-level comparison."""

    query_index: int
    reference_index: int
    # The index into `ORIENTATIONS` that makes the query resemble the reference.
    orientation: int


def find_candidates(queries: Array, references: Array, self_indices: Array | None = None) -> list[DuplicateCandidate]:
    """Return the pairs that may be duplicates, with each query's most similar reference first.

    Args:
        queries: Flattened thumbnails, shape (n_queries, 256).
        references: Flattened thumbnails, shape (n_references, 256).
        self_indices: If the queries are among the references, their indices there.
    """
    if self_indices is not None and len(references) == 1:
        return []
    projections = _build_projections()
    query_descriptors = _compute_descriptors(queries)
    reference_descriptors = _compute_descriptors(references)
    neighbor_indices, _ = find_largest_products(
        _remove_orientation(query_descriptors), _remove_orientation(reference_descriptors), NEIGHBOR_COUNT, self_indices
    )
    flat_projections = np.hstack(list(projections.reshape(-1, *projections.shape[2:])))

    def compute_similarities(block: slice) -> Array:
        """Return each neighbour's best similarity over the warps, shape (n_queries, n_orientations, n_neighbors)."""
        projected = queries[block] @ flat_projections
        variants = _normalize_descriptors(projected.reshape(len(projected), -1, FREQUENCY_COUNT**2))
        similarities = variants @ reference_descriptors[neighbor_indices[block]].mT
        return similarities.reshape(len(variants), len(ORIENTATIONS), len(_WARPS), -1).max(axis=2)

    similarities = map_blocks(compute_similarities, len(queries), 256)
    distances = 1 - similarities.max(axis=1)
    # With few references, most of a query's neighbours may be its duplicates.
    typical_distances = np.median(distances, axis=1) if distances.shape[1] == NEIGHBOR_COUNT else np.ones(len(queries))
    max_distances = np.maximum(MAX_DISTANCE_RATIO * typical_distances, MAX_ABSOLUTE_DISTANCE)
    columns = np.argsort(distances, axis=1, stable=True)[:, :MAX_CANDIDATES_PER_QUERY]
    nearest_distances = np.take_along_axis(distances, columns, axis=1)
    rows, ranks = np.nonzero(nearest_distances < max_distances[:, None])
    candidates = []
    for query_index, column in zip(rows.tolist(), columns[rows, ranks].tolist(), strict=True):
        reference_index = int(neighbor_indices[query_index, column])
        orientation = int(similarities[query_index, :, column].argmax())
        candidates.append(DuplicateCandidate(query_index, reference_index, orientation))
    return candidates


def _compute_descriptors(thumbnails: Array) -> Array:
    identity_projection = _build_projections()[0, 0]
    return map_blocks(lambda block: _normalize_descriptors(thumbnails[block] @ identity_projection), len(thumbnails))


def _normalize_descriptors(descriptors: Array) -> Array:
    """Scale to unit length. The descriptor of a constant thumbnail, which is only rounding error, stays near 0."""
    norms = np.linalg.norm(descriptors, axis=-1, keepdims=True)
    return descriptors / np.maximum(norms, _MIN_DESCRIPTOR_NORM)


def _remove_orientation(descriptors: Array) -> Array:
    """Return unit vectors that are equal for all orientations of a thumbnail.

    A flip negates the DCT coefficients of odd frequency along its axis, and a transposition swaps the axes.
    """
    coefficients = descriptors.reshape(-1, FREQUENCY_COUNT, FREQUENCY_COUNT)
    invariants = np.abs(coefficients)
    invariants[:, ::2, ::2] = coefficients[:, ::2, ::2]
    is_upper = np.triu(np.ones((FREQUENCY_COUNT, FREQUENCY_COUNT), bool))
    ordered = np.where(is_upper, np.maximum(invariants, invariants.mT), np.minimum(invariants, invariants.mT))
    return ordered.reshape(len(descriptors), -1)


@cache
def _build_projections() -> Array:
    """Return the linear maps from a thumbnail to its descriptor, shape (n_orientations, n_warps, 256, 64).

    The descriptor is the low-frequency DCT of the thumbnail after subtracting its mean, under a window that ignores the
    corners, which cropping and rotation change.
    """
    from scipy.fft import dctn
    from scipy.ndimage import affine_transform

    pixel_count = THUMBNAIL_SIDE**2
    impulses = np.eye(pixel_count).reshape(pixel_count, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    center = np.full(2, (THUMBNAIL_SIDE - 1) / 2)
    radii = np.hypot(*(np.indices(impulses.shape[1:]) - center[0])) / (THUMBNAIL_SIDE / 2)
    window = np.clip((1.05 - radii) / 0.4, 0, 1)
    # Natural images have amplitudes near 1 / frequency, so this weighting whitens them.
    frequency_weights = np.hypot(*np.indices((FREQUENCY_COUNT, FREQUENCY_COUNT)))

    def build_projection(zoom: float, degrees: float, x_shift: float, y_shift: float) -> Array:
        cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        matrix = np.eye(3)
        matrix[1:, 1:] = zoom * np.array([[cosine, -sine], [sine, cosine]])
        offset = center - matrix[1:, 1:] @ center + [y_shift, x_shift]
        warped = affine_transform(impulses, matrix, (0, *offset), order=1, mode="nearest")
        means = (warped * window).sum(axis=(1, 2), keepdims=True) / window.sum()
        spectra = dctn((warped - means) * window, axes=(1, 2), norm="ortho")[:, :FREQUENCY_COUNT, :FREQUENCY_COUNT]
        return (spectra * frequency_weights).reshape(pixel_count, -1)

    warp_projections = np.array([build_projection(*warp) for warp in _WARPS], np.float32)
    pixel_indices = np.arange(pixel_count, dtype=np.uint8).reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    index_image = Image.fromarray(pixel_indices)
    permutations = (np.asarray(orient_image(index_image, index)).ravel() for index in range(len(ORIENTATIONS)))
    return np.array([warp_projections[:, np.argsort(permutation)] for permutation in permutations])
