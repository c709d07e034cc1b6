"""k-nearest-neighbour search: exact, or approximate with a faiss index whose recall is measured."""

from oodscope.numerics.neighbors.cosine import (
    NeighborGraph,
    append_norm_column,
    build_neighbor_graph,
    compute_cosine_distances,
    find_euclidean_neighbors,
    find_nearest_neighbors,
)
from oodscope.numerics.neighbors.exact import find_largest_products

__all__ = [
    "NeighborGraph",
    "append_norm_column",
    "build_neighbor_graph",
    "compute_cosine_distances",
    "find_euclidean_neighbors",
    "find_largest_products",
    "find_nearest_neighbors",
]
