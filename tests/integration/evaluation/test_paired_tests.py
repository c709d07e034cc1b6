"""Confidence intervals and paired tests that cover the variation between both images and seeds."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.quality.paired_test_coverage import Scenario, estimate_coverage
from oodscope import open_study
from oodscope.evaluation.metrics_table import summarize_metrics_table
from oodscope.evaluation.statistics.paired_tests import SeedEstimate
from support.factories import write_protocol_study


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    detectors = 'use = [{ name = "knn", group = 5 }, "scale", "msp", "energy"]'
    return open_study(write_protocol_study(tmp_path_factory.mktemp("gains"), detectors))


def compare_score_pairs(pool, detector):
    """Return whether each OOD score exceeds each ID score, as floats of shape (n_ood, n_id)."""
    id_scores, ood_scores = pool.split(pool.scores(detector))
    return (ood_scores[:, None] > id_scores).astype(float)


@pytest.mark.parametrize(("seed_std", "undercovering_interval"), [(0, "seeds alone"), (0.4, "images alone")])
@pytest.mark.slow
def test_interval_over_images_and_seeds_covers_where_one_component_does_not(seed_std, undercovering_interval):
    coverage_by_interval = estimate_coverage(Scenario(seed_std, images=60), 80)
    assert coverage_by_interval["images and seeds"] >= 0.92
    assert coverage_by_interval[undercovering_interval] < 0.9


def test_seed_estimate_without_image_variance_matches_t_test():
    values = np.array([[0.011], [0.02], [0.032]])
    estimate = SeedEstimate(values, np.zeros((3, 20, 1)))
    expected = stats.ttest_1samp(values[:, 0], 0)
    assert_allclose(estimate.compute_p_value(), expected.pvalue, rtol=1e-6)
    assert_allclose(estimate.value + estimate.compute_margin(), expected.confidence_interval().high)


def test_group_comparison_matches_delong_covariances_between_seeds(results, cli):
    def compute_pair_differences(set_name, seed):
        pool = results.pool(set_name, "m", seed)
        return compare_score_pairs(pool, "msp") - compare_score_pairs(pool, "scale")

    # Shape (n_seeds, n_sets, n_ood, n_id).
    differences = np.array([[compute_pair_differences(set_name, seed) for set_name in "ab"] for seed in range(3)])
    id_placements = differences.mean(axis=(1, 2))
    ood_placements = [differences[:, set_index].mean(axis=2) / 2 for set_index in (0, 1)]
    seed_covariances = sum(np.cov(placements) / 90 for placements in (id_placements, *ood_placements))
    image_variance = seed_covariances[np.triu_indices(3, 1)].mean()
    differences_by_seed = differences.mean(axis=(1, 2, 3))
    seed_margin = stats.t.ppf(0.975, 2) * stats.sem(differences_by_seed)
    image_margin = stats.t.ppf(0.975, 19) * np.sqrt(image_variance)

    completed = cli("compare", results.study.path, "msp", "--model", "m", "--format", "csv")
    row = pd.read_csv(io.StringIO(completed.stdout)).set_index(["ood", "against"]).loc["near", "scale"]
    assert row["difference"] == pytest.approx(differences_by_seed.mean())
    assert row["high"] - row["difference"] == pytest.approx(np.hypot(seed_margin, image_margin), rel=0.2)
    assert (row["p_value"] < 0.05) == (row["low"] * row["high"] > 0)
    assert row["p_corrected"] >= row["p_value"]
    assert results.compare("msp", "scale", "near", "m")["p_value"][0] == pytest.approx(row["p_value"])


def test_gain_is_zero_for_detectors_with_identical_rankings(results):
    gains = results.gains("knn-plus(k=1)", "knn-distance(k=1)", "m", "fs_fpr95")
    assert (gains["difference"] == 0).all()
    assert (gains["p_value"] == 1).all()


def test_transductive_detector_is_ranked_separately_even_if_best(results):
    transductive_label = "knn-plus(group=5)"
    table = results.table("m")
    mean_aurocs = table[~table["is_group"]].groupby("detector")["auroc"].mean()
    assert mean_aurocs.idxmax() == transductive_label
    best_inductive_label = mean_aurocs.drop(transductive_label).idxmax()
    assert summarize_metrics_table(table).startswith(f"Best AUROC on average: {best_inductive_label} ")
    assert results.intervals("near", "m")["detector"].iloc[-1] == transductive_label
    for layout, expected_row_count in (("long", 5), ("paper", 1)):
        lines = results.formatted_table("markdown", "m", layout=layout).splitlines()
        rows = [line for line in lines if "group=5" in line and "|" in line]
        assert len(rows) == expected_row_count
        assert not any("**" in row for row in rows)
