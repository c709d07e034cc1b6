import numpy as np
import pytest
from scipy.stats import binom, gamma, norm, permutation_test, rankdata

from oodscope.audit.outliers import compute_rank_test_p_value, count_outliers, count_outliers_by_rank


def test_rank_test_p_value_matches_exact_permutation_test():
    """With 60 scores the tail has three ranks, and the 34,220 choices of three audit scores can be enumerated."""
    ranks = rankdata(-np.arange(60))
    weights = np.maximum(np.log(4 / ranks), 0)
    audit_indices = [10, 30, 58]
    samples = weights[audit_indices], np.delete(weights, audit_indices)
    expected = permutation_test(
        samples, lambda audit, _, axis: audit.sum(axis), n_resamples=np.inf, alternative="greater", vectorized=True
    ).pvalue
    actual = compute_rank_test_p_value(np.array(audit_indices), np.delete(np.arange(60), audit_indices))
    assert actual == pytest.approx(expected, abs=3 * np.sqrt(expected * (1 - expected) / 1999))


def test_rank_test_keeps_its_level_on_heavy_tailed_scores():
    rng = np.random.default_rng(0)
    counts = [count_outliers_by_rank(rng.standard_cauchy(120), rng.standard_cauchy(300)) for _ in range(60)]
    assert np.count_nonzero(counts) <= binom.ppf(0.99, 60, 0.025)


def test_rank_test_counts_the_scores_above_the_calibration_set():
    scores = np.r_[np.linspace(0, 0.9, 90), np.linspace(1.01, 1.02, 6)]
    assert count_outliers_by_rank(scores, np.linspace(0, 1, 130)) == 6


def test_rank_test_finds_no_outliers_among_tied_scores():
    assert count_outliers_by_rank(np.zeros(100), np.zeros(100)) == 0


def test_outliers_are_counted_despite_mislabelled_calibration_images():
    calibration_scores = np.r_[norm.ppf(np.linspace(0.01, 0.99, 298)), 5.0, 6.0]
    scores = np.r_[norm.ppf(np.linspace(0.02, 0.9, 120)), np.linspace(3.0, 4.0, 5)]
    assert count_outliers(scores, calibration_scores) == 5


@pytest.mark.parametrize("audit_count", [120, 1000])
def test_exchangeable_skewed_scores_rarely_contain_outliers(audit_count):
    rng = np.random.default_rng(0)
    distribution = gamma(8)
    trial_count = 60
    false_finding_count = 0
    for _ in range(trial_count):
        z_scores = (distribution.rvs(audit_count + 300, random_state=rng) - distribution.mean()) / distribution.std()
        false_finding_count += count_outliers(z_scores[:audit_count], z_scores[audit_count:]) >= 3
    assert false_finding_count <= binom.ppf(0.99, trial_count, 0.05)
