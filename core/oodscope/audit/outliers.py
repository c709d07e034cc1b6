"""Tests of whether the highest scores of an audit set exceed what ID scores explain."""

import math

import numpy as np

from oodscope.numerics.metrics import p_values
from oodscope.runtime.lazy_array import Array

# Scores are in standard deviations of the ID scores.
OUTLIER_Z_THRESHOLD = 3
EXTREME_Z_THRESHOLD = 5
RANK_TEST_LEVEL = 0.025
TAIL_TEST_LEVEL = 0.001
MIN_TAIL_FIT_COUNT = 6  # calibration scores to which the exponential tail is fitted
TAIL_FRACTION = 0.05  # the rank test uses only this top fraction of the pooled scores
PERMUTATION_COUNT = 1999
MIN_ENRICHMENT = 2  # outliers must be this many times as numerous as the ID images expected at their scores
# The exceedance test's level is lenient, because it also requires a minimum score, count and fraction of outliers.
EXCEEDANCE_TEST_LEVEL = 0.1
EXCEEDANCE_Z_THRESHOLD = 2.75
MAX_EXCEEDANCE_CLASS_RATIO = 2
MIN_EXCEEDANCE_COUNT = 4
MIN_EXCEEDANCE_FRACTION = 0.025  # of the audit set


def count_outliers(scores: Array, calibration_scores: Array, max_class_ratio: float = 1) -> int:
    """Return how many of the highest `scores` are outliers, by whichever test finds the most.

    `max_class_ratio` is the audit set's largest class frequency relative to `id`. Under strong label shift the
    calibration scores are only approximately matched to the audit set, so the lenient exceedance test is omitted.
    """
    is_exchangeable = max_class_ratio < MAX_EXCEEDANCE_CLASS_RATIO
    return max(
        count_outliers_by_rank(scores, calibration_scores),
        count_outliers_by_exceedance(scores, calibration_scores) if is_exchangeable else 0,
        _count_outliers_by_tail_fit(scores, calibration_scores),
        int(is_extreme(scores, calibration_scores).sum()),
    )


def is_extreme(scores: Array, calibration_scores: Array) -> Array:
    """Return whether each score is so high that it is an outlier without any other evidence."""
    return scores > max(EXTREME_Z_THRESHOLD, calibration_scores.max() + 1)


def compute_rank_test_p_value(scores: Array, calibration_scores: Array) -> float:
    """Return the permutation p-value for the null hypothesis that both arrays are exchangeable.

    The statistic is a truncated Savage score: the sum of log(tail_size / rank) over those `scores` that rank among
    the `tail_size` highest of both arrays. It is sensitive to a few very high ranks, and ignores the bulk.
    """
    pooled_scores = np.r_[calibration_scores, scores]
    tail_size = math.ceil(TAIL_FRACTION * len(pooled_scores))
    weights = np.log((tail_size + 1) / np.arange(1, tail_size + 1))

    def compute_statistic(top_indices: Array) -> float:
        return weights[top_indices >= len(calibration_scores)].sum()

    # The stable sort ranks calibration scores first among ties, which is conservative.
    observed = compute_statistic(np.argsort(-pooled_scores, stable=True)[:tail_size])
    rng = np.random.default_rng(0)
    permutations = (rng.choice(len(pooled_scores), tail_size, replace=False) for _ in range(PERMUTATION_COUNT))
    exceedance_count = sum(compute_statistic(indices) >= observed for indices in permutations)
    return (1 + exceedance_count) / (1 + PERMUTATION_COUNT)


def count_outliers_by_rank(scores: Array, calibration_scores: Array) -> int:
    """Return the most significant number of top `scores`, or 0 unless the rank test rejects exchangeability."""
    from scipy.special import bdtrc

    if compute_rank_test_p_value(scores, calibration_scores) > RANK_TEST_LEVEL:
        return 0
    sorted_p_values = np.sort(p_values(scores, calibration_scores))
    counts = np.arange(1, len(scores) + 1)
    is_candidate = (sorted_p_values <= TAIL_FRACTION) & (counts >= MIN_ENRICHMENT * len(scores) * sorted_p_values)
    if not is_candidate.any():
        return 0
    counts = counts[is_candidate][::-1]  # largest first, so that it wins where probabilities underflow to 0
    probabilities = bdtrc(counts - 1, len(scores), sorted_p_values[counts - 1])
    return int(counts[probabilities.argmin()])


def count_outliers_by_exceedance(scores: Array, calibration_scores: Array) -> int:
    """Return the most significant count of `scores` above a threshold, relative to `calibration_scores`, or 0.

    A few mislabelled calibration images occupy the top ranks, which removes most of the rank test's power. This test
    compares only the counts above each high score, which are about binomial if both arrays are exchangeable.
    """
    from scipy.special import bdtrc

    high_scores = np.sort(scores[scores > EXCEEDANCE_Z_THRESHOLD])[::-1]
    counts = np.arange(1, len(high_scores) + 1)
    calibration_counts = len(calibration_scores) - np.searchsorted(np.sort(calibration_scores), high_scores)
    audit_fraction = len(scores) / (len(scores) + len(calibration_scores))
    probabilities = bdtrc(counts - 1, counts + calibration_counts, audit_fraction)
    min_count = max(MIN_EXCEEDANCE_COUNT, MIN_EXCEEDANCE_FRACTION * len(scores))
    is_significant = (probabilities <= EXCEEDANCE_TEST_LEVEL) & (counts >= min_count)
    if not is_significant.any():
        return 0
    return int(counts[is_significant][probabilities[is_significant].argmin()])


def _count_outliers_by_tail_fit(scores: Array, calibration_scores: Array) -> int:
    """Return how many `scores` are too high for an exponential tail fitted to the top fifth of `calibration_scores`.

    Unlike ranks, it can detect a few outliers in an audit set that is much larger than the calibration set.
    """
    from scipy.special import bdtrc

    candidates = np.sort(scores[scores > OUTLIER_Z_THRESHOLD])[::-1]
    tail_size = max(MIN_TAIL_FIT_COUNT, len(calibration_scores) // 5)
    tail = np.sort(calibration_scores)[-tail_size:]
    total_excess = max((tail - tail[0]).sum(), 1e-6)
    # The predictive survival function is Lomax, since the exponential's rate is estimated.
    survival = (1 + np.maximum(candidates - tail[0], 0) / total_excess) ** -(len(tail) - 1)
    exceedance_probabilities = survival * len(tail) / (len(calibration_scores) + 1)
    is_significant = bdtrc(np.arange(len(candidates)), len(scores), exceedance_probabilities) < TAIL_TEST_LEVEL
    return int(np.flatnonzero(is_significant).max(initial=-1)) + 1
