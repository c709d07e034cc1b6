"""Re-ranking of the review queue by kernel ridge regression on the verdicts."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit
from scipy.stats import norm
from sklearn.kernel_ridge import KernelRidge

from oodscope.data.outputs import normalize_rows
from oodscope.numerics import relevance_feedback
from oodscope.numerics.relevance_feedback import SimilarityKernel, apply_relevance_feedback, compute_prior_z_scores


def make_clustered_images(count, cluster_count=20):
    """Return an uninformative prior, clustered unit features, and each image's cluster."""
    rng = np.random.default_rng(0)
    clusters = np.arange(count) % cluster_count
    unit_features = normalize_rows(rng.normal(size=(cluster_count, 48))[clusters] + rng.normal(0, 0.4, (count, 48)))
    return rng.normal(size=count), unit_features, clusters


def compute_priorities(prior, unit_features, reviewed, is_ood):
    return apply_relevance_feedback(prior, SimilarityKernel(unit_features), reviewed, is_ood).priority


def compute_reference_priorities(prior, unit_features, reviewed, is_ood):
    kernel_width = relevance_feedback.KERNEL_WIDTH_FRACTION * cdist(unit_features, unit_features, "cosine").mean()
    ridge = KernelRidge(alpha=relevance_feedback.RIDGE_PENALTY, kernel="rbf", gamma=1 / (2 * kernel_width))
    ridge.fit(
        unit_features[reviewed].astype(float), is_ood - expit(prior[reviewed] - relevance_feedback.EVEN_ODDS_Z_SCORE)
    )
    return prior + relevance_feedback.RESIDUAL_GAIN * ridge.predict(unit_features)


def test_prior_z_scores_spread_tied_p_values_in_rank_order():
    actual = compute_prior_z_scores(np.array([0.1, 0.1, 0.5, 0.55, 1.0]), id_count=9)
    assert actual == pytest.approx(norm.isf([0.025, 0.075, 0.45, 0.525, 0.95]))


def test_priorities_without_verdicts_keep_rank_order():
    p_values = np.sort(np.random.default_rng(0).integers(1, 21, 5000) / 20)
    _, unit_features, _ = make_clustered_images(5000)
    actual = compute_priorities(
        compute_prior_z_scores(p_values, 19), unit_features, np.empty(0, int), np.empty(0, bool)
    )
    assert (np.diff(actual) < 0).all()


@pytest.mark.parametrize("count", [1, 7, 200])
def test_priorities_match_scikit_learn_kernel_ridge_with_duplicates(count):
    prior, unit_features, clusters = make_clustered_images(600)
    unit_features[1:5] = unit_features[0]
    reviewed = np.arange(count)
    expected = compute_reference_priorities(prior, unit_features, reviewed, clusters[reviewed] < 3)
    assert compute_priorities(prior, unit_features, reviewed, clusters[reviewed] < 3) == pytest.approx(
        expected, abs=0.03
    )


@pytest.mark.parametrize("initial_prior", [-3, 0, 5])
def test_ood_verdict_raises_and_id_verdict_lowers_its_cluster_for_any_prior(initial_prior):
    prior, unit_features, clusters = make_clustered_images(600)
    prior[:2] = initial_prior
    for row, is_ood, sign in ((0, True, 1), (1, False, -1)):
        priority_changes = sign * (
            compute_priorities(prior, unit_features, np.array([row]), np.array([is_ood])) - prior
        )
        assert priority_changes[clusters == row].min() > max(0, priority_changes[clusters != row].max())


def test_cached_kernel_columns_are_reused_and_do_not_change_priorities(monkeypatch):
    prior, unit_features, clusters = make_clustered_images(600)
    monkeypatch.setattr(relevance_feedback, "MAX_KERNEL_BYTES", 32 * 4 * 600)
    kernel = SimilarityKernel(unit_features)
    for count in (1, 2, 1, 40, 300, 301, 300):
        reviewed = np.arange(count)
        previous_columns = set(kernel._cached_columns)
        actual = apply_relevance_feedback(prior, kernel, reviewed, clusters[reviewed] < 3).priority
        assert actual.tolist() == compute_priorities(prior, unit_features, reviewed, clusters[reviewed] < 3).tolist()
        assert len(kernel._cached_columns) == min(count, 32)
    assert len(set(kernel._cached_columns) - previous_columns) <= 2


def test_promoted_image_reports_nearest_outlier_only_within_distance_limit():
    prior, unit_features, clusters = make_clustered_images(2000)
    outlier_indices = np.array([0, 1, 20])
    actual = apply_relevance_feedback(
        prior, SimilarityKernel(unit_features), outlier_indices, np.ones(3, bool), flag_threshold=1
    )
    is_promoted = (prior < 1) & (actual.priority - np.median(actual.priority - prior) >= 1)
    assert (is_promoted & (clusters > 1)).any()
    assert (actual.similar_outlier_indices[~is_promoted] == -1).all()
    distances = (
        cdist(unit_features, unit_features[outlier_indices], "cosine")
        / cdist(unit_features, unit_features, "cosine").mean()
    )
    is_similar = distances.min(axis=1) < relevance_feedback.SIMILAR_DISTANCE_FRACTION
    expected = np.where(is_similar, outlier_indices[distances.argmin(axis=1)], -1)
    assert set(expected[is_promoted]) == {-1, 0, 1, 20}
    assert np.mean(actual.similar_outlier_indices[is_promoted] == expected[is_promoted]) > 0.99


@pytest.mark.parametrize("value", [0, 0.5])
def test_identical_images_get_equal_priorities(value):
    priority_changes = compute_priorities(
        np.zeros(9), np.full((9, 4), value, np.float32), np.array([0, 1]), np.array([True, True])
    )
    residual = expit(relevance_feedback.EVEN_ODDS_Z_SCORE)
    expected = relevance_feedback.RESIDUAL_GAIN * 2 * residual / (2 + relevance_feedback.RIDGE_PENALTY)
    assert priority_changes == pytest.approx([expected] * 9, rel=1e-3)


def test_oldest_and_latest_rare_verdicts_count_among_thousands():
    prior, unit_features, clusters = make_clustered_images(6000)
    reviewed = np.r_[0, np.flatnonzero(clusters > 1)[:4000], 1]
    priority_changes = compute_priorities(prior, unit_features, reviewed, clusters[reviewed] <= 1) - prior
    assert priority_changes[clusters <= 1].min() > priority_changes[clusters > 1].max()


def test_subsampled_kernel_centers_approximate_exact_regression():
    prior, unit_features, clusters = make_clustered_images(2000)
    reviewed = np.arange(1500)
    expected = compute_reference_priorities(prior, unit_features, reviewed, clusters[reviewed] < 3)
    actual = compute_priorities(prior, unit_features, reviewed, clusters[reviewed] < 3)
    assert np.corrcoef(actual - prior, expected - prior)[0, 1] > 0.98
