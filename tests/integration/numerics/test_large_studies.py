"""The code paths for large studies, which these tests reach by lowering the size thresholds."""

import shutil
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from oodscope import Outputs, Reference, analysis, built_in, open_study, score
from oodscope.cache import store
from oodscope.data.outputs import normalize_rows
from oodscope.demo import write_demo
from oodscope.detectors.activation import react
from oodscope.detectors.checks import make_blob_outputs
from oodscope.detectors.reference import uses_index
from oodscope.evaluation.statistics import intervals
from oodscope.numerics.neighbors import exact, index
from oodscope.runtime import lazy_array, parallel
from support.factories import replace_in_study, write_outputs_study

RECALL_K = 10


@pytest.fixture
def low_index_threshold(monkeypatch):
    """Use an approximate index for more than 1000 references."""
    monkeypatch.setattr(index, "MAX_EXACT_REFERENCE_COUNT", 1000)
    monkeypatch.setattr(index, "RECALL_SAMPLE_SIZE", 200)


@pytest.fixture(scope="module")
def demo_features_toml(tmp_path_factory):
    """A [data] table of the demo images' features, from its contrastive network."""
    directory = tmp_path_factory.mktemp("demo")
    study_path = write_demo(directory)
    run = open_study(study_path).model_run("contrastive")
    set_names_by_file = {"train": ["train"], "id": ["id"], "merged": ["unseen-clothes", "digits", "photos"]}
    for file_stem, set_names in set_names_by_file.items():
        np.save(directory / file_stem, np.vstack([run.get_outputs(run.sets[name]).features for name in set_names]))
    root = directory.as_posix()
    return f'[data]\ntrain = "{root}/train.npy"\nid = "{root}/id.npy"\nood.merged = "{root}/merged.npy"'


@pytest.fixture
def demo_features_study(demo_features_toml, tmp_path):
    study_path = tmp_path / "study.toml"
    study_path.write_text(demo_features_toml)
    return study_path


def compute_recall(neighbor_indices, queries, references, excludes_self=False):
    """Return the recall at RECALL_K of `neighbor_indices` against a brute-force search, counting ties as correct."""
    distances = cdist(queries, references, "cosine")
    kth_column = RECALL_K if excludes_self else RECALL_K - 1
    kth_distances = np.sort(distances, axis=1)[:, [kth_column]]
    neighbor_distances = np.take_along_axis(distances, neighbor_indices[:, :RECALL_K].astype(int), axis=1)
    return np.mean(neighbor_distances <= kth_distances + 1e-6)


@pytest.mark.usefixtures("low_index_threshold")
@pytest.mark.slow
def test_index_reaches_target_recall_and_is_cached(demo_features_study, monkeypatch, capsys):
    pool = open_study(demo_features_study).pool()
    features = pool.outputs.features
    train_neighbors = pool.reference.neighbors(pool.outputs).indices
    pool_neighbors = pool.find_neighbors()
    assert pool.min_recall >= 0.99
    assert compute_recall(train_neighbors, features, pool.reference.train.features) >= 0.99
    assert compute_recall(pool_neighbors, features, features, excludes_self=True) >= 0.99
    assert (pool_neighbors != np.arange(len(pool))[:, None]).all()
    assert '"merged" are approximate, with a recall of' in capsys.readouterr().err

    monkeypatch.setattr(index, "_build_index", lambda *_: pytest.fail("the index was rebuilt"))
    reference = open_study(demo_features_study).model_run().reference
    assert reference.neighbors(Outputs(features)).indices.min() >= 0


@pytest.mark.usefixtures("low_index_threshold")
def test_truncated_index_is_rebuilt(demo_features_study, tmp_path):
    expected = open_study(demo_features_study).pool().find_neighbors()
    (index_path,) = tmp_path.glob("cache/indexes/*.npz")
    index_path.write_bytes(index_path.read_bytes()[:-999])
    shutil.rmtree(tmp_path / "cache/neighbors")
    assert_array_equal(open_study(demo_features_study).pool().find_neighbors(), expected)


@pytest.mark.usefixtures("low_index_threshold")
def test_exact_search_option_disables_index(demo_features_study, monkeypatch):
    monkeypatch.setattr(index, "WorkerProcess", lambda _: pytest.fail("an index was used"))
    pool = open_study(replace_in_study(demo_features_study, "[data]", 'search = "exact"\n[data]')).pool()
    features = pool.outputs.features
    assert pool.min_recall is None
    assert compute_recall(pool.find_neighbors(), features, features, excludes_self=True) == 1


@pytest.mark.usefixtures("low_index_threshold")
@pytest.mark.parametrize("feature_dim", [23, 24])
def test_nnguide_uses_index_for_unnormalized_vectors(feature_dim, capsys):
    train, id_outputs, _ = make_blob_outputs(class_sizes=(300,) * 30, feature_dim=feature_dim, query_count=1500)
    bank = normalize_rows(train.features) * logsumexp(train.logits, axis=1)[:, None]
    products = normalize_rows(id_outputs.features) @ bank.T
    expected = -logsumexp(id_outputs.logits, axis=1) * np.sort(products, axis=1)[:, -10:].mean(axis=1)
    actual = score("nnguide", train, id_outputs)
    assert "approximate" in capsys.readouterr().err
    assert np.isclose(actual, expected, rtol=1e-5).mean() > 0.95
    assert_allclose(actual, expected, rtol=0.03)


@pytest.mark.usefixtures("low_index_threshold")
def test_isotropic_features_fall_back_to_exact_search():
    references, queries = np.random.default_rng(0).normal(size=(2, 1500, 101))
    neighbor_indices = Reference(Outputs(references)).neighbors(Outputs(queries)).indices
    assert compute_recall(neighbor_indices, queries, references) == 1


def assert_scores_close(actual, expected):
    # `fused-pool` standardizes ratios of small float32 distances, which amplifies their rounding errors.
    pd.testing.assert_series_equal(actual["fused-pool"], expected["fused-pool"], atol=5e-3)
    # `fused` needs an absolute tolerance, because its scores can be near 0.
    pd.testing.assert_series_equal(actual["fused"], expected["fused"], rtol=1e-4, atol=5e-5)
    fused_columns = ["fused-pool", "fused"]
    pd.testing.assert_frame_equal(actual.drop(columns=fused_columns), expected.drop(columns=fused_columns), rtol=1e-4)


@pytest.mark.slow
def test_lazy_arrays_and_memory_mapped_entries_give_same_scores(image_study, monkeypatch):
    expected = open_study(image_study).scores()
    cache_directory = image_study.parent / "other-cache"
    monkeypatch.setattr(lazy_array, "MAX_MATERIALIZED_BYTES", 0)
    monkeypatch.setattr(store, "MEMORY_MAP_THRESHOLD_BYTES", 1000)
    assert_scores_close(open_study(image_study, cache_directory).scores(), expected)

    shutil.rmtree(cache_directory / "scores")
    truncated_path, *_, deleted_path = sorted(cache_directory.glob("neighbors/*.npy"))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-9])
    deleted_path.unlink()
    assert_scores_close(open_study(image_study, cache_directory).scores(), expected)


@pytest.mark.slow
def test_no_detector_copies_large_training_set(monkeypatch):
    train, id_outputs, _ = make_blob_outputs(class_sizes=(400,) * 150, feature_dim=192, query_count=20)
    monkeypatch.setattr(lazy_array, "MAX_MATERIALIZED_BYTES", 2**20)
    monkeypatch.setattr(exact, "REFERENCE_BLOCK_SIZE", 4096)
    monkeypatch.setattr(parallel, "CPU_COUNT", 1)
    monkeypatch.setattr(react, "_MAX_ACTIVATION_COUNT", 2**18)
    score("isolation-forest", id_outputs, id_outputs)  # Its lazy imports would otherwise count towards the peak.
    for name, detector_class in built_in().items():
        if name in ("odin", "mcm", "neglabel"):  # These need a network.
            continue
        parameters = {"dimensions": 16} if hasattr(detector_class, "dimensions") else {}
        tracemalloc.start()
        try:
            score(name, train, id_outputs, **parameters)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak_bytes < 0.6 * train.features.nbytes, name


def test_jackknife_interval_widths_match_bootstrap(tmp_path, monkeypatch):
    study_path = write_outputs_study(tmp_path, '[detectors]\nuse = ["msp", "energy"]', query_count=3000)
    bootstrap = analysis.intervals(open_study(study_path).pool(), "aupr")

    monkeypatch.setattr(intervals, "MAX_BOOTSTRAP_POOL_SIZE", 1000)
    pool = open_study(study_path, tmp_path / "other-cache").pool()
    jackknife = analysis.intervals(pool, "aupr")
    assert set(analysis.paired_test(pool, "msp", "energy")["test"]) == {"jackknife"}
    assert_allclose(jackknife["high"] - jackknife["low"], bootstrap["high"] - bootstrap["low"], rtol=0.5)


def test_search_is_exact_without_faiss(monkeypatch):
    assert uses_index(10**6, use_exact_search=False)
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert not uses_index(10**6, use_exact_search=False)
