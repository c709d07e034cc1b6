"""The public API rejects unlabelled data, NaN, out-of-range arguments and arguments of the wrong type."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from oodscope import InvalidInputError, OodscopeError, analysis, check_detector, evaluate, open_study, p_values, score
from support.factories import replace_in_study, write_outputs_study

DETECTORS = '[detectors]\nuse = ["msp", "knn-distance"]'


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return open_study(write_outputs_study(tmp_path_factory.mktemp("validation"), DETECTORS))


@pytest.mark.parametrize(
    "compute_metric",
    [
        lambda results, pool: results.intervals(pool.name),
        lambda results, pool: results.intervals(pool.name, over_seeds=True),
        lambda results, pool: results.compare("msp", "knn-distance", pool.name),
        lambda results, pool: results.compute_low_prevalence_metrics(pool.name),
        lambda results, pool: analysis.k_sensitivity(results, pool.name),
        lambda results, pool: analysis.intervals(pool),
        lambda results, pool: analysis.paired_test(pool, "msp", "knn-distance"),
        lambda results, pool: analysis.curves(pool, ["msp"]),
        lambda results, pool: analysis.at_threshold(pool, "msp"),
        lambda results, pool: analysis.class_metrics(pool, "msp"),
        lambda results, pool: analysis.rarity(pool),
        lambda results, pool: analysis.purity_by_image(pool),
        lambda results, pool: analysis.purity_by_share(pool),
        lambda results, pool: analysis.find_exclusive_detections(
            analysis.disagreement(pool, "msp", "knn-distance"), "first"
        ),
        lambda results, pool: pool.compute_metrics(pool.run.get_detector("msp")),
        lambda results, pool: pool.compute_failure_metrics(pool.run.get_detector("msp")),
    ],
)
def test_metrics_reject_audit_set(results, compute_metric):
    compute_metric(results, results.pool("far"))
    with pytest.raises(OodscopeError, match=r"audit set.*\[data\.ood\]"):
        compute_metric(results, results.pool("incoming"))


def test_disagreement_has_no_ood_label_for_audit_images(results):
    frame = analysis.disagreement(results.pool("incoming"), "msp", "knn-distance")
    assert frame["is_ood"].isna().tolist() == (frame["set"] == "incoming").tolist()


def test_audit_only_study_is_scored_once_and_has_no_purity(tmp_path):
    study_path = replace_in_study(write_outputs_study(tmp_path, DETECTORS), 'ood.far = "far.npz"', "")
    open_study(study_path).run(pages=False)
    results = open_study(study_path)
    assert not results.plan(pages=False).jobs
    with pytest.raises(OodscopeError, match=r"\[data\.ood\]"):
        analysis.purity(results)


@pytest.mark.parametrize(
    ("scores", "id_scores", "message"),
    [
        ([1, np.nan], [0, 1], "^scores contains NaN.*index 1"),
        ([9], [np.nan, 0, 1], "^id_scores contains NaN.*index 0"),
        ([9], [], "^id_scores.*not empty"),
        ([9], [[0, 1], [2, 3]], "^id_scores must be one-dimensional"),
        (["high"], [0, 1], "^scores must be numeric"),
    ],
)
def test_p_values_rejects_invalid_scores(scores, id_scores, message):
    with pytest.raises(OodscopeError, match=message):
        p_values(scores, id_scores)


def test_p_values_ranks_infinity():
    assert_allclose(p_values([-np.inf, np.inf], [0, 1, 2]), [1, 1 / 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: analysis.at_threshold(pool, "msp", -0.1), "passing.*-0.1"),
        (lambda pool: analysis.at_threshold(pool, "msp", 95), "passing.*95"),
        (lambda pool: analysis.at_threshold(pool, "msp", np.nan), "passing.*nan"),
        (lambda pool: analysis.at_threshold(pool, "msp").precision(5), "ood_rate.*5"),
        (lambda pool: analysis.compute_true_negative_rate(pool, "msp", np.nan), "threshold contains NaN"),
        (lambda pool: analysis.rarity(pool, shares=[5]), "shares.*5"),
        (lambda pool: analysis.rarity(pool, shares=[0]), "shares.*0"),
        (lambda pool: analysis.purity_by_image(pool, 0), "k must"),
        (lambda pool: analysis.purity_by_image(pool, 240), "k must.*239"),
        (lambda pool: analysis.intervals(pool, "auc"), "auroc"),
        (lambda pool: analysis.intervals(pool, detectors=[]), "at least one detector"),
        (lambda pool: analysis.curves(pool, []), "at least one detector"),
        (lambda pool: analysis.mistaken_for(pool, "msp", "cat"), 'no class "cat"'),
        (lambda pool: analysis.Subject.in_pool(pool, -1), "position.*-1"),
        (lambda pool: analysis.Subject.from_set(pool, "id", 120), "position.*119"),
        (lambda pool: analysis.Subject.in_pool(pool, 0).training_neighbors(-1), "count.*-1"),
        (lambda pool: analysis.deviations(pool, 240), "position.*239"),
        (lambda pool: pool.locate(-1), "position.*-1"),
        (lambda pool: pool.convert_to_percentiles(np.array([np.nan]), "msp"), "scores contains NaN"),
        (lambda pool: evaluate([0, 1], ["high"]), "ood_scores must be numeric"),
    ],
)
def test_invalid_argument_is_named_in_error(results, call, message):
    with pytest.raises(OodscopeError, match=message):
        call(results.pool("far"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda results: results.formatted_table("markdwn"), '^kind has the unknown value "markdwn".*"markdown"'),
        (lambda results: results.formatted_table(layout="papr"), '^layout has the unknown value "papr".*"paper"'),
        (lambda results: results.formatted_table(metrics=["auroc"]), 'require layout="paper".*got layout="long"'),
        (lambda results: results.formatted_table(layout="paper", metrics="auroc"), r'^metrics .*Pass \["auroc"\]'),
        (lambda results: results.formatted_table(layout="paper", sets="far"), r'^sets .*Pass \["far"\]'),
        (lambda results: results.describe_group_leaders(name_column="label"), "^name_column has the unknown value"),
        (lambda results: results.list_pool_names("train"), '^roles has the unknown value "train"'),
        (lambda results: results.intervals("farr"), 'no OOD set or group "farr". Did you mean "far"'),
        (lambda results: results.compare("msp", "knn-distance", "farr"), 'no OOD set or group "farr"'),
        (lambda results: results.compute_low_prevalence_metrics("farr"), 'no OOD set "farr"'),
        (lambda results: results.flag(sets="incoming"), r'^sets .*Pass \["incoming"\]'),
        (lambda results: results.flag(rule=0.05), "^rule must be of type FlagRule; got float"),
        (lambda results: results.diagnose(pd.DataFrame()), "^audit must be of type AuditResult; got DataFrame"),
        (lambda results: results.build_audit_table(pd.DataFrame()), "^audit must be of type AuditResult"),
        (lambda results: analysis.k_sensitivity(results, "farr"), 'no OOD set "farr"'),
        (lambda results: analysis.k_sensitivity(results, "far", detectors="knn-distance"), "^detectors must be a list"),
    ],
)
def test_results_reject_invalid_argument_before_computing(results, tmp_path, call, message):
    uncached_results = open_study(results.study.path, cache=tmp_path)
    original_paths = sorted(tmp_path.rglob("*"))
    with pytest.raises(InvalidInputError, match=message):
        call(uncached_results)
    assert sorted(tmp_path.rglob("*")) == original_paths


def test_purity_rejects_pool_in_place_of_results(results):
    with pytest.raises(InvalidInputError, match=r"^results must be of type Results; got Pool"):
        analysis.purity(results.pool("far"))


def test_purity_by_image_uses_k_beyond_cached_neighbor_count(results):
    pool = results.pool("far")
    # Each image's neighbours are all 239 others, of which 120 are OOD for an ID image and 119 for an OOD image.
    expected = np.repeat([120 / 239, 119 / 239], 120)
    assert_allclose(analysis.purity_by_image(pool, 239)["ood_share"], expected)


def test_score_accepts_label_with_parameters():
    train_features, query_features = np.random.default_rng(0).normal(size=(2, 40, 6))
    distances = np.sort(cdist(query_features, train_features, "cosine"))
    for parameters, k in (({}, 5), ({"k": 3}, 3)):
        actual = score("knn-distance(k=5)", train_features, query_features, **parameters)
        assert_allclose(actual, distances[:, :k].mean(axis=1), atol=1e-6)
    check_detector("knn-distance(k=5)")
