"""The power and the error control of the slice search, and the intervals of small slices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.quality.slice_search import BASE_MISS_RATE, estimate_rates
from oodscope.evaluation.metrics_by_column import compute_bin_metrics
from oodscope.evaluation.statistics.slice_search import ErrorSample, search_slices


def test_planted_slice_among_40_is_named_first():
    first_fraction, _ = estimate_rates(image_count=1000, slice_miss_rate=0.5, trial_count=100)
    assert first_fraction >= 0.95


def test_without_a_bad_slice_one_is_rarely_named():
    _, any_fraction = estimate_rates(image_count=1000, slice_miss_rate=BASE_MISS_RATE, trial_count=300)
    assert any_fraction <= 0.05


def test_slices_that_only_overlap_the_worst_are_omitted():
    rng = np.random.default_rng(0)
    cameras, months = rng.integers(10, size=(2, 5000))
    is_error = rng.random(5000) < np.select([cameras == 3, months == 7], [0.8, 0.4], 0.1)
    codes_by_column = {"site": cameras // 2, "camera": cameras, "lens": cameras, "month": months}
    slices = search_slices([ErrorSample(is_error, codes_by_column)])
    assert [(result.column, result.code) for result in slices] == [("camera", 3), ("month", 7)]


def test_slices_are_ordered_when_their_p_values_underflow():
    rng = np.random.default_rng(0)
    cameras = rng.integers(10, size=50_000)
    is_error = rng.random(50_000) < np.select([cameras == 1, cameras == 8], [0.7, 0.9], 0.05)
    slices = search_slices([ErrorSample(is_error, {"camera": cameras})])
    assert [(result.code, result.p_value) for result in slices] == [(8, 0), (1, 0)]


@pytest.mark.parametrize("is_error", [False, True])
def test_constant_outcome_has_no_slices(is_error):
    assert search_slices([ErrorSample(np.full(100, is_error), {"camera": np.arange(100) % 4})]) == []


@pytest.mark.parametrize(("images_per_bin", "true_auroc"), [(5, 0.95), (20, 0.8), (60, 0.9)])
def test_auroc_intervals_of_small_bins_cover_the_true_value(images_per_bin, true_auroc):
    codes = np.repeat(np.arange(400), images_per_bin)
    scores = np.random.default_rng(0).normal(size=(1, 2 * len(codes)))
    scores[:, len(codes) :] += np.sqrt(2) * stats.norm.ppf(true_auroc)
    table = compute_bin_metrics(scores, np.tile(codes, 2), len(codes))
    coverage = ((table["auroc_low"] <= true_auroc) & (true_auroc <= table["auroc_high"])).mean()
    assert_allclose(coverage, 0.955, atol=0.035)
