"""The contract of every built-in detector, and its agreement with a reference implementation."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import spearmanr

from oodscope import (
    Need,
    NeighborDetector,
    OodscopeError,
    Outputs,
    Reference,
    built_in,
    check_detector,
    evaluate,
    score,
)
from oodscope.detectors import scoring
from oodscope.detectors.distance import class_gaussians, typicality_mean
from oodscope.detectors.parameters import list_parameters
from oodscope.numerics import gaussian
from oodscope.numerics.neighbors import exact
from oodscope.runtime import lazy_array, parallel
from support.factories import concatenate_outputs, make_blob_outputs
from support.reference_implementations import compute_reference_scores, find_pool_neighbors

DETECTOR_NAMES = [name for name, detector in built_in().items() if not {Need.LIVE, Need.WORDS} & set(detector.needs)]
NEIGHBOR_DETECTOR_NAMES = [name for name in DETECTOR_NAMES if issubclass(built_in()[name], NeighborDetector)]
TRAIN, ID_OUTPUTS, OOD_OUTPUTS = make_blob_outputs()
POOL = concatenate_outputs(ID_OUTPUTS, OOD_OUTPUTS)
TOLERANCES = {"rtol": 2e-4, "atol": 2e-6}


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_detector_passes_contract_checks_and_beats_chance(name):
    check_detector(built_in()[name])
    scores = score(name, TRAIN, POOL)
    assert evaluate(scores[:30], scores[30:])["auroc"] > 0.6
    assert np.array_equal(scores, score(name, replace(TRAIN), replace(POOL)))


@pytest.mark.parametrize("name", DETECTOR_NAMES)
@settings(max_examples=3)
@given(order=st.permutations(range(24)), block_size=st.integers(1, 40))
def test_scores_are_invariant_to_row_order_class_names_and_block_size(name, order, block_size):
    parameters = {"bank": 40} if name == "patch-knn" else {}  # every image searches the bank block by block
    # With blocks of one row, the time is proportional to the product of the two sets' sizes.
    train, id_outputs, ood_outputs = make_blob_outputs(class_sizes=(12, 12, 12), feature_dim=8, query_count=12)
    pool = concatenate_outputs(id_outputs, ood_outputs)
    expected = score(name, train, pool, **parameters)[order]
    relabeled_train = replace(train, labels=np.array(["42", "cat", "3"])[train.labels])
    split_into_blocks = parallel.split_into_blocks
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module in (parallel, exact, class_gaussians, gaussian, typicality_mean):
            monkeypatch.setattr(module, "split_into_blocks", lambda count, _: split_into_blocks(count, block_size))
        monkeypatch.setattr(lazy_array, "MAX_MATERIALIZED_BYTES", 0)
        assert_allclose(
            score(name, relabeled_train, pool.select_rows(np.array(order)), **parameters), expected, **TOLERANCES
        )


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_scores_are_finite_for_zero_rows_constant_features_and_singleton_class(name):
    train, id_outputs, ood_outputs = make_blob_outputs(class_sizes=(1, 5, 40), feature_dim=30)

    def make_degenerate(outputs):
        features = outputs.features.copy()
        features[:, 3] = 1
        features[2] = 0
        return replace(outputs, features=features)

    assert np.isfinite(
        score(name, make_degenerate(train), make_degenerate(concatenate_outputs(id_outputs, ood_outputs)))
    ).all()


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_scores_are_finite_for_identical_training_rows(name):
    identical_rows = TRAIN.select_rows(np.zeros(6, int))
    train = replace(identical_rows, labels=[0, 1] * 3, head_weight=TRAIN.head_weight, head_bias=TRAIN.head_bias)
    assert np.isfinite(score(name, train, POOL.select_rows(np.array([0, 40])))).all()


@pytest.mark.parametrize(
    ("class_sizes", "feature_dim", "k", "dimensions"),
    [((60, 60, 60), 12, 10, 128), ((4, 30, 90), 20, 3, 128), ((50, 50, 50), 40, 25, 8), ((12, 12, 12), 60, 1, 128)],
)
def test_scores_match_reference_implementations(class_sizes, feature_dim, k, dimensions):
    train, id_outputs, ood_outputs = make_blob_outputs(class_sizes, feature_dim, seed=1)
    pool = concatenate_outputs(id_outputs, ood_outputs)
    expected = compute_reference_scores(train, pool, k, dimensions)
    assert sorted([*expected, "fused", "fused-pool"]) == DETECTOR_NAMES  # test_fused.py covers these two
    for name in expected:
        parameter_names = {parameter.name for parameter in list_parameters(built_in()[name]())}
        values = {"k": k, "dimensions": dimensions, "bank": 16 * len(train)}
        parameters = {key: value for key, value in values.items() if key in parameter_names}
        assert_allclose(score(name, train, pool, **parameters), expected[name], err_msg=name, **TOLERANCES)


@pytest.mark.parametrize("name", NEIGHBOR_DETECTOR_NAMES)
@pytest.mark.parametrize("group", [1, 3])
def test_k_sweep_equals_scoring_at_each_k(name, group):
    sweep_scores = scoring.compute_k_sweep(built_in()[name](group=group), Reference(TRAIN), POOL, 40)
    for k in (1, 7, 40):
        assert_allclose(sweep_scores[:, k - 1], score(name, TRAIN, POOL, k=k, group=group), **TOLERANCES)


def test_group_averages_scores_over_pool_neighbors():
    image_scores = score("rmd", TRAIN, POOL)
    expected = [image_scores[[index, *find_pool_neighbors(POOL.features, index, 4)]].mean() for index in range(60)]
    assert_allclose(score("rmd", TRAIN, POOL, group=5), expected)


@pytest.mark.parametrize("name", ["msp", "entropy", "gen"])
def test_highly_confident_logits_do_not_tie(name):
    confident_outputs = Outputs(np.ones((2, 12)), np.array([[40.0, 0, 0], [60, 0, 0]]))
    less_confident_score, more_confident_score = score(name, TRAIN, confident_outputs)
    assert less_confident_score > more_confident_score > 0


@pytest.mark.parametrize("name", ["knn-distance", "knn-plus", "mahalanobis", "rmd", "ssd-plus", "typicality"])
@pytest.mark.parametrize(("dtype", "factor"), [(np.float16, 1), (np.float64, 1), (np.float32, 1000)])
def test_scale_invariant_scores_ignore_dtype_and_scale(name, dtype, factor):
    train, pool = (outputs.features.astype(np.float16).astype(np.float32) for outputs in (TRAIN, POOL))
    actual = score(name, Outputs((train * factor).astype(dtype), labels=TRAIN.labels), (pool * factor).astype(dtype))
    assert_allclose(actual, score(name, Outputs(train, labels=TRAIN.labels), pool), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["knn-distance", "knn-plus", "mahalanobis", "ssd-plus", "typicality", "isolation-forest", "vim", "fdbd"]
)
@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_ranking_is_stable_at_extreme_feature_scales(name, factor):
    train = replace(TRAIN, features=TRAIN.features * np.float32(factor), head_weight=TRAIN.head_weight / factor)
    actual = score(name, train, replace(POOL, features=POOL.features * np.float32(factor)))
    assert spearmanr(actual, score(name, TRAIN, POOL)).statistic > 0.999


def test_unlabeled_training_set_is_one_class():
    one_class = Outputs(TRAIN.features, labels=np.zeros(180))
    assert_allclose(score("ssd-plus", TRAIN.features, POOL.features), score("ssd-plus", one_class, POOL.features))
    with pytest.raises(OodscopeError, match="two classes"):
        score("rmd", TRAIN.features, POOL.features)


def test_explicit_k_above_set_size_is_rejected_and_default_k_is_capped():
    with pytest.raises(OodscopeError, match=r"k is 20.*only 4 images"):
        score("knn-distance", TRAIN.features[:4], POOL, k=20)
    assert_allclose(score("knn-plus", TRAIN.features[:4], POOL), score("knn-plus", TRAIN.features[:4], POOL, k=4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: score("knn-distance", np.ones((5, 4)), np.ones((5, 3))), '"images": 3 features.*"train" has 4'),
        (lambda: Outputs(np.array([[1, 2], [np.nan, 0], [np.inf, 0]]), name="x"), '"x": NaN.*rows 1, 2'),
        (lambda: Outputs(np.ones((1, 20_000))), "limit of 16384"),
        (lambda: Outputs(np.ones((2, 3)), np.ones((3, 2))), "2 rows of features, but 3 of logits"),
        (lambda: score("knn-plus", TRAIN, POOL, k=0), "k is 0"),
        (lambda: score("ash", replace(TRAIN, features=-TRAIN.features), POOL), "never negative"),
    ],
)
def test_invalid_input_reports_cause(call, message):
    with pytest.raises(OodscopeError, match=message):
        call()
