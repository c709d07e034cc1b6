"""Approximate maximum inner product search: a faiss index proposes candidates, which are re-ranked in float32."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from oodscope.numerics.neighbors import exact, faiss_index
from oodscope.numerics.neighbors.scan import compute_selected_products, select_top_k
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks, split_into_blocks
from oodscope.runtime.progress import open_progress_bar
from oodscope.runtime.worker import WorkerProcess

# Returns the serialised index from the cache, or calls its argument to build the index on a cache miss.
IndexLoader = Callable[[Callable[[], Array]], Array]

MAX_EXACT_REFERENCE_COUNT = 150_000  # callers use an index for more references than this
RECALL_SAMPLE_SIZE = 1000  # queries
RECALL_K = 10
TARGET_RECALL = 0.996  # on the sample, so that the recall over all queries reaches 0.99
_RECALL_TOLERANCE = 1e-6  # relative error of an inner product
_QUERY_BLOCK_SIZE = 8192
_INSERTION_BLOCK_SIZE = 32_768
_TRAINING_VECTORS_PER_LIST = 40


@dataclass(frozen=True)
class _SearchParameters:
    probe_count: int  # inverted lists visited per query
    candidate_count: int  # references re-ranked per query


def find_largest_products(
    queries: Array, references: Array, k: int, self_indices: Array | None, get_or_build_index: IndexLoader
) -> tuple[Array, Array, float | None]:
    """Return the indices and values of each query's `k` largest inner products, and the recall on a query sample.

    Both arrays have shape (n_queries, k), largest product first. `self_indices` gives a reference to exclude for each
    query. If no index reaches `TARGET_RECALL` faster than exact search, the search is exact and the recall is None.
    """
    if len(queries) > 4 * RECALL_SAMPLE_SIZE:
        result = _search_with_index(queries, references, k, self_indices, get_or_build_index)
        if result is not None:
            return result
    indices, products = exact.find_largest_products(queries, references, k, self_indices)
    return indices, products, None


def _search_with_index(
    queries: Array, references: Array, k: int, self_indices: Array | None, get_or_build_index: IndexLoader
) -> tuple[Array, Array, float] | None:
    """Return the indices, the products and the sample recall, or None if `TARGET_RECALL` is out of reach."""
    indices, products = exact.allocate_search_results(len(queries), k)
    list_count = math.isqrt(len(references))
    rng = np.random.default_rng(0)
    sample_rows = np.sort(rng.choice(len(queries), RECALL_SAMPLE_SIZE, replace=False))

    def search_exactly(rows: Array, neighbor_count: int) -> tuple[Array, Array]:
        excluded_indices = None if self_indices is None else self_indices[rows]
        return exact.find_largest_products(queries[rows], references, neighbor_count, excluded_indices)

    with closing(WorkerProcess("holds the index")) as worker:

        def search_index(rows: Array, neighbor_count: int, parameters: _SearchParameters) -> tuple[Array, Array]:
            excluded_indices = None if self_indices is None else self_indices[rows]
            candidates = _score_candidates(worker, queries[rows], references, excluded_indices, parameters)
            return select_top_k(*candidates, neighbor_count)

        serialized_index = get_or_build_index(partial(_build_index, worker, references, list_count))
        worker.call(faiss_index.load_index, serialized_index)
        del serialized_index  # frees this process's copy before the search
        _, exact_products = search_exactly(sample_rows, RECALL_K)
        kth_products = exact_products[:, -1:]
        min_correct_products = kth_products - _RECALL_TOLERANCE * np.maximum(np.abs(kth_products), 1)

        def measure_recall(parameters: _SearchParameters) -> float:
            # Products are compared rather than indices, because duplicates of an image are equally correct.
            _, sample_products = search_index(sample_rows, RECALL_K, parameters)
            return float(np.mean(sample_products >= min_correct_products))

        initial_parameters = _SearchParameters(probe_count=4, candidate_count=k + k // 4 + 1)
        max_parameters = _SearchParameters(probe_count=list_count // 3, candidate_count=16 * k)
        tuning_result = _tune_search_parameters(measure_recall, initial_parameters, max_parameters)
        if tuning_result is None:
            return None
        parameters, recall = tuning_result
        with open_progress_bar("Finding neighbours by index", len(queries)) as advance:
            for block in split_into_blocks(len(queries), _QUERY_BLOCK_SIZE):
                rows = np.arange(block.start, block.stop)
                indices[block], products[block] = search_index(rows, k, parameters)
                advance(len(rows))

    incomplete_rows = np.flatnonzero(products[:, -1] == -np.inf)
    if len(incomplete_rows):
        indices[incomplete_rows], products[incomplete_rows] = search_exactly(incomplete_rows, k)
    return indices, products, recall


def _score_candidates(
    worker: WorkerProcess,
    queries: Array,
    references: Array,
    excluded_indices: Array | None,
    parameters: _SearchParameters,
) -> tuple[Array, Array]:
    """Return the candidates that the index in `worker` proposes, and their float32 products (−∞ where excluded)."""
    padded_queries = _append_coordinate(queries, 0)
    indices = worker.call(
        faiss_index.search_candidates, padded_queries, parameters.probe_count, parameters.candidate_count
    )

    def compute_products(block: slice) -> Array:
        return compute_selected_products(queries[block], references, indices[block])

    products = map_blocks(compute_products, len(queries), 256)
    if excluded_indices is not None:
        products[indices == excluded_indices[:, None]] = -np.inf
    return indices, products


def _build_index(worker: WorkerProcess, references: Array, list_count: int) -> Array:
    """Build an index of `references` with `list_count` inverted lists in `worker`, and return it serialised.

    The index ranks by Euclidean distance. An extra coordinate gives all references the same norm, which makes that
    ranking equal to the ranking by inner product.
    """
    squared_norms = map_blocks(lambda block: np.square(references[block]).sum(axis=1), len(references))
    extra_coordinates = np.sqrt(squared_norms.max() - squared_norms)
    max_norm = np.sqrt(squared_norms.max()) or 1

    def build_unit_vectors(rows: Array | slice) -> Array:
        return _append_coordinate(references[rows], extra_coordinates[rows]) / max_norm

    shuffled_rows = np.random.default_rng(0).permutation(len(references))
    training_rows = np.sort(shuffled_rows[: _TRAINING_VECTORS_PER_LIST * list_count])
    with open_progress_bar("Building an index", len(references)) as advance:
        worker.call(faiss_index.create_index, build_unit_vectors(training_rows), list_count)
        for block in split_into_blocks(len(references), _INSERTION_BLOCK_SIZE):
            worker.call(faiss_index.add_vectors, build_unit_vectors(block))
            advance(block.stop - block.start)
    return worker.call(faiss_index.serialize_index)


def _append_coordinate(vectors: Array, coordinate: Array | float) -> Array:
    """Return `vectors` with `coordinate` as the last column, zero-padded to the even dimension that the index needs."""
    added_column_count = 2 - vectors.shape[1] % 2
    padded_vectors = np.pad(vectors, [(0, 0), (0, added_column_count)])
    padded_vectors[:, -1] = coordinate
    return padded_vectors


def _tune_search_parameters(
    measure_recall: Callable[[_SearchParameters], float],
    parameters: _SearchParameters,
    max_parameters: _SearchParameters,
) -> tuple[_SearchParameters, float] | None:
    """Double the probe count or the candidate count, whichever raises recall more, until it reaches `TARGET_RECALL`.

    Return the final parameters and their recall, or None if they would exceed `max_parameters`.
    """
    recall = measure_recall(parameters)
    while recall < TARGET_RECALL:
        more_probes = _SearchParameters(2 * parameters.probe_count, parameters.candidate_count)
        more_candidates = _SearchParameters(parameters.probe_count, 2 * parameters.candidate_count)
        trials = [
            (option, measure_recall(option))
            for option in (more_probes, more_candidates)
            if option.probe_count <= max_parameters.probe_count
            and option.candidate_count <= max_parameters.candidate_count
        ]
        if not trials:
            return None
        parameters, recall = max(trials, key=lambda trial: trial[1])
    return parameters, recall
