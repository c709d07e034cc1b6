"""Exact nearest-neighbour search."""

import faiss
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from oodscope import Outputs, Reference
from oodscope.data.outputs import normalize_rows
from oodscope.detectors.outputs_cache import subsample_pool
from oodscope.numerics import neighbors
from oodscope.numerics.neighbors import exact, torch_scans


def make_unit_vectors(count, feature_dim=16, seed=0):
    return normalize_rows(np.random.default_rng(seed).normal(size=(count, feature_dim)))


@given(st.integers(2, 900), st.integers(1, 30), st.integers(1, 1000), st.booleans())
def test_search_matches_sorted_distance_matrix(count, k, block_size, is_self_search):
    references = make_unit_vectors(count)
    queries = references if is_self_search else make_unit_vectors(20, seed=1)
    distances = cdist(queries, references, "cosine")
    if is_self_search:
        np.fill_diagonal(distances, np.inf)
    self_indices = np.arange(count) if is_self_search else None
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(exact, "REFERENCE_BLOCK_SIZE", max(block_size, count // 20))
        graph = neighbors.find_nearest_neighbors(queries, references, k, self_indices)
    expected = np.sort(distances, axis=1)[:, : min(k, count - is_self_search)]
    assert_allclose(graph.distances, expected, atol=1e-6)
    assert_allclose(np.take_along_axis(distances, graph.indices, axis=1), expected, atol=1e-6)


def test_search_matches_faiss():
    references = make_unit_vectors(20_000, 32)
    queries = make_unit_vectors(200, 32, seed=1)
    products, indices = faiss.knn(queries, references, 100, faiss.METRIC_INNER_PRODUCT)
    graph = neighbors.find_nearest_neighbors(queries, references, 100)
    assert_allclose(graph.distances, 1 - products, atol=1e-6)
    assert (graph.indices == indices).mean() > 0.999


def test_search_excludes_self_by_index_among_identical_rows():
    identical_rows = make_unit_vectors(1).repeat(30, axis=0)
    graph = neighbors.find_nearest_neighbors(identical_rows, identical_rows, 100, np.arange(30))
    expected = [np.delete(np.arange(30), index) for index in range(30)]
    assert np.array_equal(np.sort(graph.indices, axis=1), expected)
    assert not graph.distances.any()


def test_near_duplicate_distances_keep_relative_precision():
    near_duplicate_rows = normalize_rows(make_unit_vectors(1) + 1e-4 * np.random.default_rng(1).normal(size=(50, 16)))
    expected = np.sort(cdist(near_duplicate_rows[:5], near_duplicate_rows[5:], "sqeuclidean") / 2, axis=1)
    assert_allclose(
        neighbors.find_nearest_neighbors(near_duplicate_rows[:5], near_duplicate_rows[5:], 100).distances,
        expected,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("pool_size", "indices", "k"),
    [
        (400, np.flatnonzero(np.arange(400) % 20), 10),
        (400, np.flatnonzero(np.arange(400) % 20), 99),
        (3000, np.arange(0, 3000, 11), 10),
    ],
    ids=["large subsample", "large subsample and k", "small subsample"],
)
def test_subsampled_pool_neighbors_match_new_search(pool_size, indices, k):
    pool = Outputs(make_unit_vectors(pool_size))
    reference = Reference(Outputs(make_unit_vectors(5)))
    distances = cdist(pool.features[indices], pool.features[indices], "cosine")
    expected = np.argsort(distances, axis=1)[:, :k]
    actual = reference.find_pool_groups(subsample_pool(pool, indices), k)
    assert (actual == expected).mean() > 0.999


def make_tight_clusters(rng):
    return np.repeat(make_unit_vectors(12, 64), 400, axis=0) + 0.01 * rng.normal(size=(4800, 64))


def make_near_duplicates(rng):
    return np.repeat(make_unit_vectors(240, 64), 20, axis=0) + 1e-3 * rng.normal(size=(4800, 64))


POINT_GENERATORS = {
    "tight classes": make_tight_clusters,
    "near duplicates": make_near_duplicates,
    "one direction": lambda rng: 10 + rng.normal(size=(4800, 64)),
    "no structure": lambda rng: rng.normal(size=(4800, 64)),
}


@pytest.mark.parametrize("distribution", POINT_GENERATORS)
@pytest.mark.parametrize("build_scan", [torch_scans.build_bfloat16_scan, torch_scans.build_device_scan])
def test_accelerated_scan_is_exact_where_plain_bfloat16_is_not(distribution, build_scan, monkeypatch):
    rng = np.random.default_rng(0)
    points = normalize_rows(rng.permutation(POINT_GENERATORS[distribution](rng)))
    query_indices = np.arange(0, 4800, 8)
    exact_products = points[query_indices].astype(float) @ points.T.astype(float)
    exact_products[np.arange(len(query_indices)), query_indices] = -np.inf
    expected = np.sort(exact_products, axis=1)[:, :-11:-1]

    # A plain bfloat16 search returns wrong neighbours on these inputs.
    bfloat16_points = torch.from_numpy(points).bfloat16()
    bfloat16_products = (bfloat16_points[query_indices] @ bfloat16_points.T).float().numpy() - 9 * np.isinf(
        exact_products
    )
    bfloat16_indices = np.argsort(bfloat16_products, axis=1)[:, -10:]
    products_of_bfloat16_neighbors = np.sort(np.take_along_axis(exact_products, bfloat16_indices, axis=1), axis=1)[
        :, ::-1
    ]
    assert np.abs(products_of_bfloat16_neighbors - expected).max() > 1e-5

    monkeypatch.setattr(exact, "_select_scan_builder", lambda _: build_scan)
    monkeypatch.setattr(exact, "REFERENCE_BLOCK_SIZE", 2300)
    indices, products = neighbors.find_largest_products(points[query_indices], points, 10, query_indices)
    assert_allclose(np.take_along_axis(exact_products, indices, axis=1), expected, atol=1e-6)
    assert_allclose(products, expected, atol=1e-6)


@given(st.integers(1, 40), st.integers(1, 9), st.floats(-3, 3), st.integers(0, 99))
def test_bfloat16_scan_is_exact_for_any_dimension_scale_and_sign(feature_dim, k, scale_exponent, seed):
    rng = np.random.default_rng(seed)
    references = (rng.normal(1, 1, (900, feature_dim)) * rng.normal(size=(900, 1)) * 10**scale_exponent).astype(
        np.float32
    )
    queries = np.vstack([make_unit_vectors(30, feature_dim, seed), np.zeros((1, feature_dim), np.float32)])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(exact, "_select_scan_builder", lambda _: torch_scans.build_bfloat16_scan)
        products = neighbors.find_largest_products(queries, references, k)[1]
    expected = -np.sort(-queries.astype(float) @ references.T, axis=1)[:, :k]
    assert_allclose(products, expected, rtol=1e-5, atol=1e-5 * 10**scale_exponent)
