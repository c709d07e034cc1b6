"""Metrics and neighbour purity on random subsamples of a pool with a given OOD prevalence."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from oodscope.cache.keys import CacheKey
from oodscope.detectors import Detector, scoring
from oodscope.detectors.base import DEFAULT_K
from oodscope.detectors.introspection import is_transductive
from oodscope.detectors.outputs_cache import subsample_pool
from oodscope.evaluation.metrics_table import aggregate_mean_and_std
from oodscope.evaluation.purity import compute_ood_neighbor_fractions
from oodscope.evaluation.statistics.intervals import SeedPools, validate_seed_pools
from oodscope.experiment import Pool
from oodscope.numerics.metrics import METRIC_NAMES, compute_metrics
from oodscope.numerics.validation import check_fraction
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import track_progress

OOD_PREVALENCES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
MAX_SAMPLE_SIZE = 10_000
_LOW_PREVALENCE = 0.01
# Subsamples are drawn until they contain about this many OOD images in total, within the two limits below.
_TARGET_TOTAL_OOD_COUNT = 600
_MIN_SUBSAMPLE_COUNT = 3
_MAX_SUBSAMPLE_COUNT = 25


def compute_sample_sizes(pool: Pool, prevalence: float) -> tuple[int, int]:
    """Return the numbers of ID and OOD images in the largest subsample of `pool` with the OOD `prevalence`."""
    sample_size = min(MAX_SAMPLE_SIZE, len(pool.id_set) / (1 - prevalence), len(pool.target_set) / prevalence)
    return round(sample_size * (1 - prevalence)), round(sample_size * prevalence)


def _select_feasible_prevalences(pool: Pool, prevalences: Sequence[float]) -> list[float]:
    """Return the `prevalences` at which a subsample of `pool` has at least one ID image and one OOD image."""
    return [prevalence for prevalence in prevalences if min(compute_sample_sizes(pool, prevalence)) > 0]


def _iter_subsamples(pool: Pool, prevalence: float) -> Iterator[Array]:
    """Yield the sorted pool indices of each seeded subsample. No OOD image repeats until all have been used."""
    id_count, ood_count = compute_sample_sizes(pool, prevalence)
    rng = np.random.default_rng(ood_count)
    shuffled_ood_indices = len(pool.id_set) + rng.permutation(len(pool.target_set))
    subsample_count = int(np.clip(_TARGET_TOTAL_OOD_COUNT // ood_count, _MIN_SUBSAMPLE_COUNT, _MAX_SUBSAMPLE_COUNT))
    for subsample_index in range(subsample_count):
        offsets = subsample_index * ood_count + np.arange(ood_count)
        ood_indices = shuffled_ood_indices.take(offsets, mode="wrap")
        id_indices = rng.choice(len(pool.id_set), id_count, replace=False)
        yield np.sort(np.r_[id_indices, ood_indices])


def _evaluate_subsamples(
    pool: Pool, cache_name: str, prevalence: float, evaluate: Callable[[Array], Any], parent_key: CacheKey
) -> Array:
    """Return the cached `evaluate(pool_indices)` of each subsample, shape (n_subsamples, n_values)."""

    def evaluate_all() -> Array:
        return np.array([evaluate(pool_indices) for pool_indices in _iter_subsamples(pool, prevalence)])

    return pool.cache.get_or_compute_array((cache_name, prevalence), evaluate_all, parent_key)


def _compute_subsample_metrics(pool: Pool, detector: Detector, prevalence: float) -> Array:
    """Return the metrics of `detector` on each subsample, shape (n_subsamples, n_metrics)."""

    def evaluate_metrics(pool_indices: Array) -> Array:
        if is_transductive(detector):
            subsample = subsample_pool(pool.outputs, pool_indices, use_cache=True)
            scores = scoring.compute_scores(detector, pool.reference, subsample)
        else:
            scores = pool.scores(detector)[pool_indices]
        return compute_metrics(scores, pool.is_target[pool_indices])

    return _evaluate_subsamples(pool, "metrics", prevalence, evaluate_metrics, pool.cache.get_scores_key(detector))


def _compute_subsample_purity(pool: Pool, prevalence: float) -> Array:
    """Return the percentage of OOD neighbours of ID images and of OOD images, shape (n_subsamples, 2)."""

    def evaluate_purity(pool_indices: Array) -> list[float]:
        is_ood = pool.is_target[pool_indices]
        subsample = subsample_pool(pool.outputs, pool_indices, use_cache=True)
        neighbor_indices = pool.reference.find_pool_neighbors(subsample)
        ood_fractions = compute_ood_neighbor_fractions(neighbor_indices, is_ood, DEFAULT_K)
        return [100 * ood_fractions[~is_ood].mean(), 100 * ood_fractions[is_ood].mean()]

    return _evaluate_subsamples(pool, "purity", prevalence, evaluate_purity, pool.cache.neighbors_key)


def rarity(
    pool: Pool, detectors: Sequence[str | Detector] | None = None, shares: Sequence[float] = OOD_PREVALENCES
) -> pd.DataFrame:
    """Evaluate detectors on random subsamples of a pool at several OOD prevalences.

    Transductive detectors score each subsample separately.

    Args:
        pool: The pool of an OOD set.
        detectors: Detectors or their labels. Default: the study's.
        shares: The fractions of OOD images, each strictly between 0 and 1. A fraction for which the pool is too small
            is skipped. Default: seven values from 0.005 to 0.5.

    Returns:
        One row per `detector` and `share`. `auroc`, `aupr`, `fpr95` and `fpr95_id_positive` are means over the
        subsamples, with standard deviations in `auroc_sd` and so on. `uses_pool` marks the transductive detectors.

    Raises:
        InvalidInputError: If `pool` holds an audit set, if a value of `shares` is out of range,
            or if a detector is unknown or not supported by the model.
    """
    pool.check_ood_labels()
    for prevalence in shares:
        check_fraction(prevalence, "Each value of shares", inclusive=False)
    selected_detectors = pool.run.select_detectors(detectors)
    steps = list(product(_select_feasible_prevalences(pool, shares), selected_detectors))
    rows = []
    for prevalence, detector in track_progress(steps, f"Subsampling {pool.name}", "steps"):
        subsample_metrics = _compute_subsample_metrics(pool, detector, prevalence)
        rows += [(detector.label, prevalence, *values) for values in subsample_metrics]
    by_subsample = pd.DataFrame(rows, columns=["detector", "share", *METRIC_NAMES])
    summary = aggregate_mean_and_std(by_subsample, ["detector", "share"])
    is_transductive_by_label = {detector.label: is_transductive(detector) for detector in selected_detectors}
    return summary.assign(uses_pool=summary["detector"].map(is_transductive_by_label))


def compute_low_prevalence_metrics(pools: SeedPools) -> pd.DataFrame:
    """Evaluate the study's transductive detectors at an OOD prevalence of 1%, where they may be much less accurate.

    Args:
        pools: The pool of an OOD set, or that pool under each of a model's seeds.

    Returns:
        One row per transductive `detector`, with `share` (0.01) and the means over seeds of `auroc`, `aupr`, `fpr95`
        and `fpr95_id_positive`. The frame is empty if the pool is too small for that prevalence.

    Raises:
        InvalidInputError: If a pool holds an audit set.
    """
    frames = []
    for pool in validate_seed_pools(pools):
        transductive_detectors = [detector for detector in pool.run.detectors.values() if is_transductive(detector)]
        frames.append(rarity(pool, transductive_detectors, [_LOW_PREVALENCE]))
    grouped = pd.concat(frames).groupby(["detector", "share"], sort=False, as_index=False)
    return grouped[list(METRIC_NAMES)].mean()


def purity_by_share(pool: Pool) -> pd.DataFrame:
    """Compute the neighbour purity at K = 10 on the subsamples that `rarity` uses by default.

    Args:
        pool: The pool of an OOD set.

    Returns:
        One row per OOD prevalence (`share`), with the mean percentage of OOD images among the neighbours of ID images
        (`id_ood`) and of OOD images (`ood_ood`). `id_ood_sd` and `ood_ood_sd` are standard deviations over subsamples.

    Raises:
        InvalidInputError: If `pool` holds an audit set.
    """
    pool.check_ood_labels()
    rows = []
    for prevalence in _select_feasible_prevalences(pool, OOD_PREVALENCES):
        rows += [(prevalence, *percentages) for percentages in _compute_subsample_purity(pool, prevalence)]
    by_subsample = pd.DataFrame(rows, columns=["share", "id_ood", "ood_ood"])
    return aggregate_mean_and_std(by_subsample, ["share"])
