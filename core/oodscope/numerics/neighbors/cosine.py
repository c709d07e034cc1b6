"""Neighbour graphs under cosine and Euclidean distance, computed by maximum inner product search."""

from dataclasses import dataclass

import numpy as np

from oodscope.numerics.neighbors import exact
from oodscope.numerics.neighbors.scan import compute_selected_products
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks

# Below this distance, 1 − a·b loses too many float32 digits to cancellation, so ‖a − b‖² / 2 is computed instead.
_CANCELLATION_DISTANCE = 1e-3


@dataclass(frozen=True)
class NeighborGraph:
    """The indices and distances of each query's neighbours, nearest first. Both arrays have shape (n_queries, k)."""

    indices: Array
    distances: Array


def find_nearest_neighbors(
    queries: Array, references: Array, k: int, self_indices: Array | None = None
) -> NeighborGraph:
    """Return the `k` nearest `references` of each query by cosine distance. Rows must have norm 1 or 0.

    If the queries are among the references, `self_indices` gives their indices there, which are excluded.
    """
    indices, products = exact.find_largest_products(queries, references, k, self_indices)
    return build_neighbor_graph(queries, references, indices, products)


def build_neighbor_graph(queries: Array, references: Array, indices: Array, products: Array) -> NeighborGraph:
    """Convert the `indices` and `products` of an inner product search to a cosine graph, overwriting both arrays."""
    distances = np.subtract(1, products, out=products)
    rows, columns = np.nonzero(distances < _CANCELLATION_DISTANCE)
    if len(rows):

        def recompute_distances(block: slice) -> Array:
            reference_indices = indices[rows[block], columns[block]]
            differences = queries[rows[block]] - references[reference_indices]
            return np.einsum("nd,nd->n", differences, differences) / 2

        distances[rows, columns] = map_blocks(recompute_distances, len(rows), 4096)
        changed_rows = np.unique(rows)
        order = np.argsort(distances[changed_rows], axis=1, kind="stable")
        indices[changed_rows] = np.take_along_axis(indices[changed_rows], order, axis=1)
        distances[changed_rows] = np.take_along_axis(distances[changed_rows], order, axis=1)
    return NeighborGraph(indices, distances)


def append_norm_column(references: Array) -> Array:
    """Append −‖b‖² / 2 to each row b of `references`, for `find_euclidean_neighbors`.

    For a fixed query a, −‖a − b‖² / 2 has the same ranking as the inner product a·b − ‖b‖² / 2.
    """
    squared_norms = np.square(references).sum(axis=1)
    return np.column_stack([references, -squared_norms / 2]).astype(np.float32)


def find_euclidean_neighbors(queries: Array, augmented_references: Array, k: int) -> NeighborGraph:
    """Return the `k` nearest references of each low-dimensional query by Euclidean distance.

    `augmented_references` is the result of `append_norm_column`, shape (n_references, n_features + 1).
    """
    ones = np.ones(len(queries))
    augmented_queries = np.column_stack([queries, ones]).astype(np.float32)
    indices, _ = exact.find_largest_products(augmented_queries, augmented_references, k)

    def compute_distances(block: slice) -> Array:
        neighbors = augmented_references[indices[block], :-1]
        return np.linalg.norm(queries[block, None] - neighbors, axis=2)

    return NeighborGraph(indices, map_blocks(compute_distances, len(queries)))


def compute_cosine_distances(queries: Array, references: Array, indices: Array) -> Array:
    """Return the cosine distance from each query to the references in its row of `indices`, shape (n_queries, k)."""

    def compute_products(block: slice) -> Array:
        return compute_selected_products(queries[block], references, indices[block])

    products = map_blocks(compute_products, len(queries))
    return np.maximum(1 - products, 0)
