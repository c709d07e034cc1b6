"""The inner loop of exact search: one block of queries against one block of references, in float32."""

import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from oodscope.runtime.lazy_array import Array

# scan(queries, excluded_columns, min_products) returns reference columns and their float32 inner products.
# `excluded_columns` has one column to skip per query; a value out of range skips none. Each row of the result contains
# the query's k largest products, but may omit any that do not exceed `min_products[row]`. Rows are padded with −∞.
ScanFunction = Callable[[Array, Array, Array], tuple[Array, Array]]

_MAX_GATHERED_ELEMENTS = 2**18  # small enough to stay in the CPU cache


def build_float32_scan(references: Array, k: int) -> ScanFunction:
    """Return a `ScanFunction` that finds the `k` largest products with `references` by NumPy matrix multiplication."""
    get_buffer = create_scratch_buffer(np.float32, len(references))

    def scan(queries: Array, excluded_columns: Array, min_products: Array) -> tuple[Array, Array]:
        products = np.matmul(queries, references.T, out=get_buffer(len(queries)))
        products[find_self_cells(excluded_columns, len(references))] = -np.inf
        columns = _find_top_k_columns(products, k)
        return columns, np.take_along_axis(products, columns, axis=1)

    return scan


def create_scratch_buffer(dtype: DTypeLike, column_count: int) -> Callable[[int], Array]:
    """Return a function from `row_count` to an uninitialised thread-local array, shape (row_count, `column_count`).

    The array is reused, because allocating fresh memory costs as much as filling it.
    """
    thread_state = threading.local()

    def get_buffer(row_count: int) -> Array:
        if len(getattr(thread_state, "buffer", ())) < row_count:
            thread_state.buffer = np.empty((row_count, column_count), dtype)
        return thread_state.buffer[:row_count]

    return get_buffer


def find_self_cells(excluded_columns: Array, column_count: int) -> tuple[Array, Array]:
    """Return the (rows, columns) index of the entries of `excluded_columns` that lie in [0, `column_count`)."""
    rows = np.flatnonzero((excluded_columns >= 0) & (excluded_columns < column_count))
    return rows, excluded_columns[rows]


def compute_group_maxima(values: Array, group_size: int) -> Array:
    """Return each row's maxima over strided groups of `group_size` columns, shape (n_rows, n_groups).

    Group g contains the columns g, g + n_groups, g + 2 n_groups, and so on. Remainder columns belong to no group.
    """
    group_count = values.shape[1] // group_size
    grouped_values = values[:, : group_count * group_size].reshape(len(values), group_size, group_count)
    return grouped_values.max(axis=1)


def _find_top_k_columns(values: Array, k: int) -> Array:
    """Return the columns of the `k` largest `values` in each row, unsorted.

    The k largest values lie in the k column groups with the largest maxima. Computing maxima is several times faster
    than partitioning, so only those groups and the remainder columns are partitioned.
    """
    row_count, column_count = values.shape
    if column_count <= k:
        return np.broadcast_to(np.arange(column_count), values.shape)
    group_size = int(np.sqrt(column_count / k) / 2)
    if group_size < 2:
        return _partition_top_k(values, k)
    group_count = column_count // group_size
    top_groups = _partition_top_k(compute_group_maxima(values, group_size), k)
    group_columns = [top_groups + group_count * member_index for member_index in range(group_size)]
    remainder = np.arange(group_count * group_size, column_count)
    remainder_columns = np.broadcast_to(remainder, (row_count, len(remainder)))
    candidate_columns = np.hstack([*group_columns, remainder_columns])
    row_offsets = column_count * np.arange(row_count)[:, None]
    candidate_values = values.ravel().take(candidate_columns + row_offsets)
    return np.take_along_axis(candidate_columns, _partition_top_k(candidate_values, k), axis=1)


def _partition_top_k(values: Array, k: int) -> Array:
    return np.argpartition(values, -k, axis=1)[:, -k:]


def compute_selected_products(queries: Array, references: Array, reference_indices: Array) -> Array:
    """Return each query's float32 inner products with the references in its row of `reference_indices`.

    The result has the shape of `reference_indices`, whose rows may be padded with −1. Padding gives a product of −∞.
    """
    products = np.full(reference_indices.shape, -np.inf, np.float32)
    index_counts = (reference_indices >= 0).sum(axis=1)
    mean_index_count = max(index_counts.mean(), 1)
    block_size = max(1, int(_MAX_GATHERED_ELEMENTS / references.shape[1] / mean_index_count))
    for start in range(0, len(queries), block_size):
        block = slice(start, start + block_size)
        column_count = index_counts[block].max()
        block_indices = reference_indices[block, :column_count]
        products[block, :column_count] = (references.take(block_indices, axis=0) @ queries[block, :, None])[..., 0]
    products[reference_indices < 0] = -np.inf
    return products


def select_top_k(indices: Array, products: Array, k: int) -> tuple[Array, Array]:
    """Return the `indices` and `products` of the `k` largest products in each row, largest first."""
    order = np.argsort(-products, axis=1)[:, :k]
    return np.take_along_axis(indices, order, axis=1), np.take_along_axis(products, order, axis=1)
