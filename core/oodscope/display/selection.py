"""The point-in-polygon test for lasso selections in the UMAP projection."""

import numpy as np
from numpy.typing import ArrayLike

from oodscope.runtime.lazy_array import Array


def find_points_in_polygon(points: Array, polygon: ArrayLike) -> Array:
    """Return the sorted indices of the `points`, shape (n_points, 2), inside `polygon` by the even-odd rule."""
    vertices = np.asarray(polygon, np.float64).reshape(-1, 2)
    if len(vertices) < 3:
        return np.empty(0, int)
    all_x, all_y = np.ascontiguousarray(points.T)
    min_x, min_y = vertices.min(axis=0)
    max_x, max_y = vertices.max(axis=0)
    candidate_indices = np.flatnonzero((all_x >= min_x) & (all_x <= max_x) & (all_y >= min_y) & (all_y <= max_y))
    # After sorting by y, the points whose horizontal ray can cross a given edge form one slice.
    candidate_indices = candidate_indices[np.argsort(all_y[candidate_indices])]
    x = all_x[candidate_indices].astype(np.float64)
    y = all_y[candidate_indices].astype(np.float64)
    is_inside = np.zeros(len(candidate_indices), bool)
    next_vertices = np.roll(vertices, -1, axis=0)
    for (x0, y0), (x1, y1) in zip(vertices, next_vertices, strict=True):
        if y0 == y1:
            continue
        start, stop = np.searchsorted(y, sorted((y0, y1)))
        edge_x = x0 + (y[start:stop] - y0) * (x1 - x0) / (y1 - y0)
        is_inside[start:stop] ^= x[start:stop] < edge_x
    mask = np.zeros(len(points), bool)
    mask[candidate_indices] = is_inside
    return np.flatnonzero(mask)
