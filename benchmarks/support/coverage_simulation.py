"""Monte Carlo estimates of the coverage of the 95% confidence intervals. The tests run them with few trials."""

from collections.abc import Iterable

import numpy as np
from scipy.stats import norm

from oodscope import Detector, Outputs, Reference, built_in
from oodscope.detectors import scoring
from oodscope.evaluation.statistics.intervals import (
    T_CRITICAL_95,
    build_subset_scorer,
    compute_bootstrap_metrics,
    compute_independent_intervals,
    compute_jackknife_metrics,
    compute_jackknife_standard_error,
    compute_logit_interval,
    compute_placements,
)
from oodscope.numerics.metrics import METRIC_NAMES, DetectionCurve
from oodscope.runtime.lazy_array import Array

# The true metrics are computed on a grid of normal quantiles that is this many times as large as a sample.
POPULATION_SIZE_FACTOR = 2000
FEATURE_DIM = 32
# The number of ID classes, and also of OOD classes.
CLASS_COUNT = 4
TRAIN_SIZE = 1000


def estimate_independent_coverage(
    auroc: float, sizes: tuple[int, int], trial_count: int, resample: bool = True
) -> Array:
    """Return the coverage of each metric's interval for independent normal scores.

    Args:
        auroc: The true AUROC.
        sizes: The numbers of ID and OOD scores in a trial.
        trial_count: The number of trials.
        resample: Whether to run the bootstrap. Without it, only the AUROC's coverage is meaningful.

    Returns:
        The fraction of trials in which the interval contained the true value, shape (n_metrics,).
    """
    rng = np.random.default_rng(0)
    id_count, ood_count = sizes
    ood_mean = np.sqrt(2) * norm.ppf(auroc)
    bounds = []
    for _ in range(trial_count):
        id_scores = rng.normal(size=id_count)
        ood_scores = rng.normal(ood_mean, size=ood_count)
        bounds.append(_compute_independent_bounds(id_scores, ood_scores, resample))

    id_population = _compute_normal_quantiles(POPULATION_SIZE_FACTOR * id_count)
    ood_population = _compute_normal_quantiles(POPULATION_SIZE_FACTOR * ood_count) + ood_mean
    true_metrics = DetectionCurve.from_scores(id_population, ood_population).compute_metrics()
    return _compute_coverage(np.array(bounds), true_metrics)


def estimate_transductive_coverage(detector_name: str, sizes: tuple[int, int], trial_count: int) -> tuple[Array, float]:
    """Return `estimate_coverage_over_pools` for Gaussian features. `sizes` has a pool's ID and OOD counts."""
    rng = np.random.default_rng(0)
    id_count, ood_count = sizes
    centers = rng.normal(0, 0.5, (2 * CLASS_COUNT, FEATURE_DIM)) + 1

    def sample_features(row_count: int, first_label: int) -> tuple[Array, Array]:
        labels = rng.integers(first_label, first_label + CLASS_COUNT, row_count)
        return centers[labels] + rng.normal(0, 1, (row_count, FEATURE_DIM)), labels

    def sample_pool() -> Outputs:
        id_features, _ = sample_features(id_count, first_label=0)
        ood_features, _ = sample_features(ood_count, first_label=CLASS_COUNT)
        return Outputs(np.vstack([id_features, ood_features]))

    train_features, train_labels = sample_features(TRAIN_SIZE, first_label=0)
    reference = Reference(Outputs(train_features, labels=train_labels))
    detector = built_in()[detector_name]()
    pools = (sample_pool() for _ in range(trial_count))
    return estimate_coverage_over_pools(pools, id_count, detector, reference)


def estimate_coverage_over_pools(
    pools: Iterable[Outputs], id_count: int, detector: Detector, reference: Reference
) -> tuple[Array, float]:
    """Estimate the intervals' coverage for a transductive detector. The true value is the mean over `pools`.

    Args:
        pools: One pool per trial.
        id_count: The number of ID rows, which come first in each pool.
        detector: The detector to evaluate.
        reference: The training data of `detector`.

    Returns:
        The coverage of the jackknife intervals, shape (n_metrics,), and the coverage of DeLong's AUROC interval,
        which treats the scores as independent.
    """
    metrics_by_pool = []
    jackknife_bounds = []
    independent_bounds = []
    for pool in pools:
        is_ood = np.arange(len(pool)) >= id_count
        scores = scoring.compute_scores(detector, reference, pool)
        metrics = DetectionCurve.from_scores(scores[~is_ood], scores[is_ood]).compute_metrics()
        replicates = compute_jackknife_metrics(is_ood, build_subset_scorer(detector, reference, pool))
        margins = T_CRITICAL_95 * compute_jackknife_standard_error(replicates)
        metrics_by_pool.append(metrics)
        jackknife_bounds.append(compute_logit_interval(metrics, margins))
        independent_bounds.append(_compute_independent_bounds(scores[~is_ood], scores[is_ood], resample=False))

    true_metrics = np.mean(metrics_by_pool, axis=0)
    jackknife_coverage = _compute_coverage(np.array(jackknife_bounds), true_metrics)
    delong_coverage = _compute_coverage(np.array(independent_bounds), true_metrics)[0]
    return jackknife_coverage, delong_coverage


def _compute_coverage(bounds: Array, true_metrics: Array) -> Array:
    """Return the fraction of `bounds`, shape (n_trials, 2, n_metrics), that contain `true_metrics`."""
    is_covered = (bounds[:, 0] <= true_metrics) & (true_metrics <= bounds[:, 1])
    return is_covered.mean(axis=0)


def _compute_independent_bounds(id_scores: Array, ood_scores: Array, resample: bool) -> Array:
    """Return the confidence bounds for independent scores, shape (2, n_metrics). `resample` runs the bootstrap."""
    auroc = DetectionCurve.from_scores(id_scores, ood_scores).compute_metrics()[0]
    placements = compute_placements(id_scores, ood_scores)
    resamples = compute_bootstrap_metrics(id_scores, ood_scores) if resample else np.zeros((1, len(METRIC_NAMES)))
    return compute_independent_intervals(auroc, placements, len(id_scores), resamples)


def _compute_normal_quantiles(count: int) -> Array:
    return norm.ppf((np.arange(count) + 0.5) / count)
