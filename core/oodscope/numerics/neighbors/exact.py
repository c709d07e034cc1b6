"""Exact maximum inner product search, over one block of references at a time."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from oodscope.numerics.kernels import MIN_TORCH_MULTIPLICATIONS
from oodscope.numerics.neighbors.scan import ScanFunction, build_float32_scan, select_top_k
from oodscope.runtime import memory
from oodscope.runtime.hardware import may_use_cuda
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_in_parallel, split_into_blocks
from oodscope.runtime.progress import open_progress_bar

QUERY_BLOCK_SIZE = 512
REFERENCE_BLOCK_SIZE = 65_536
MAX_REFERENCE_BLOCK_ELEMENTS = 2**27


def find_largest_products(
    queries: Array, references: Array, k: int, self_indices: Array | None = None
) -> tuple[Array, Array]:
    """Return the reference indices and the values of each query's `k` largest inner products, largest first.

    Both arrays have shape (n_queries, k), with `k` capped at the number of eligible references. If the queries are
    among the references, `self_indices` gives their indices there, which are excluded.
    """
    k = min(k, len(references) - (self_indices is not None))
    indices, products = allocate_search_results(len(queries), k)
    excluded_indices = np.full(len(queries), -1) if self_indices is None else self_indices

    def search_block(scan: ScanFunction, reference_offset: int, query_block: slice) -> int:
        """Merge one scan into the top k so far, and return the number of queries processed."""
        block_queries = np.ascontiguousarray(queries[query_block])
        excluded_columns = excluded_indices[query_block] - reference_offset
        candidate_indices, candidate_products = scan(block_queries, excluded_columns, products[query_block, -1])
        if reference_offset or candidate_indices.shape[1] < k:
            candidate_indices = np.hstack([indices[query_block], candidate_indices + reference_offset])
            candidate_products = np.hstack([products[query_block], candidate_products])
        indices[query_block], products[query_block] = select_top_k(candidate_indices, candidate_products, k)
        return len(block_queries)

    feature_count = references.shape[1]
    reference_block_size = min(REFERENCE_BLOCK_SIZE, MAX_REFERENCE_BLOCK_ELEMENTS // feature_count)
    reference_blocks = split_into_blocks(len(references), reference_block_size) if k else []
    query_blocks = split_into_blocks(len(queries), QUERY_BLOCK_SIZE)
    build_scan = _select_scan_builder(len(queries) * len(references) * feature_count)
    with open_progress_bar("Finding neighbours", len(queries) * len(reference_blocks), "searches") as advance:
        for reference_block in reference_blocks:
            scan = build_scan(references[reference_block], k)
            search_query_block = partial(search_block, scan, reference_block.start)
            for query_count in map_in_parallel(search_query_block, query_blocks):
                advance(query_count)
    return indices, products


def allocate_search_results(query_count: int, k: int) -> tuple[Array, Array]:
    """Check that memory is available, and return zero indices and −∞ products, both shape (`query_count`, `k`)."""
    description = f"Finding {k:,} neighbours of {query_count:,} images"
    memory.require_memory(8 * query_count * k, description, "Lower K, or give sets a `limit`.")
    indices = np.zeros((query_count, k), np.int32)
    products = np.full((query_count, k), -np.inf, np.float32)
    return indices, products


def _select_scan_builder(multiplication_count: int) -> Callable[[Array, int], ScanFunction]:
    """Return the fastest scan builder, importing torch only for a large search on hardware that may accelerate it."""
    if multiplication_count < MIN_TORCH_MULTIPLICATIONS or not _may_have_accelerator():
        return build_float32_scan
    from oodscope.numerics.neighbors.torch_scans import select_scan_builder

    return select_scan_builder()


def _may_have_accelerator() -> bool:
    """Return whether bfloat16 CPU instructions, an Apple GPU or an NVIDIA GPU may be present."""
    from numpy._core._multiarray_umath import __cpu_features__

    return bool(__cpu_features__.get("AVX512BF16") or sys.platform == "darwin" or may_use_cuda())
