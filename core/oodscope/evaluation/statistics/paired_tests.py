"""Confidence intervals and paired tests that treat both the images and the seeds as random samples.

Every seed is evaluated on the same images, as every reader is in a multi-reader study. Following Obuchowski and
Rockette, the variance of the mean has two components. The seed component is the variance between seeds, divided by
their number. The image component is the mean covariance between seeds, estimated by a jackknife over images.

A few seeds give an imprecise seed component, so each component is scaled by its own Student's t quantile before they
are added (Banerjee's method). The interval is conservative, whichever component is larger.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from oodscope.detectors import Detector
from oodscope.evaluation.metrics_table import (
    FULL_SPECTRUM_PREFIX,
    SIGNIFICANCE_LEVEL,
    get_metric_title,
    list_metric_names,
    list_ood_sets_and_groups,
    select_comparable_rows,
    to_higher_is_better,
)
from oodscope.evaluation.statistics.intervals import (
    JACKKNIFE_FOLD_COUNT,
    DetectorComparison,
    apply_holm_correction,
    compute_logit_interval,
    get_or_compute_statistic,
)
from oodscope.experiment import Pool, Workspace
from oodscope.numerics.metrics import METRIC_NAMES, check_metric_name
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property
from oodscope.runtime.progress import track_progress

_MIN_LOG_P_VALUE = -30
_BISECTION_STEP_COUNT = 30


@dataclass(frozen=True)
class SeedEstimate:
    """The estimate of each metric's mean over seeds. Subtracting two estimates gives their paired difference.

    Attributes:
        by_seed: The metrics, shape (n_seeds, n_metrics).
        jackknife_replicates: The metrics with each fold omitted, shape (n_seeds, n_folds, n_metrics).
    """

    by_seed: Array
    jackknife_replicates: Array

    def __sub__(self, other: SeedEstimate) -> SeedEstimate:
        return SeedEstimate(self.by_seed - other.by_seed, self.jackknife_replicates - other.jackknife_replicates)

    @property
    def value(self) -> Array:
        """The mean over seeds, shape (n_metrics,)."""
        return self.by_seed.mean(axis=0)

    @locked_cached_property
    def _variance_components(self) -> tuple[Array, Array]:
        """The seed component and the image component of the variance of `value`, each of shape (n_metrics,)."""
        seed_count = len(self.by_seed)
        variance_of_mean = (JACKKNIFE_FOLD_COUNT - 1) * self.jackknife_replicates.mean(axis=0).var(axis=0)
        if seed_count == 1:
            return np.zeros_like(variance_of_mean), variance_of_mean
        mean_variance = (JACKKNIFE_FOLD_COUNT - 1) * self.jackknife_replicates.var(axis=1).mean(axis=0)
        mean_covariance = np.maximum(seed_count * variance_of_mean - mean_variance, 0) / (seed_count - 1)
        return self.by_seed.var(axis=0, ddof=1) / seed_count, mean_covariance

    def compute_margin(self, significance_level: Array | float = SIGNIFICANCE_LEVEL) -> Array:
        """Return the half-width of the confidence interval at `significance_level`, shape (n_metrics,)."""
        from scipy.special import stdtrit

        seed_variance, image_variance = self._variance_components
        seed_degrees_of_freedom = max(len(self.by_seed) - 1, 1)
        seed_quantile = stdtrit(seed_degrees_of_freedom, significance_level / 2)
        image_quantile = stdtrit(JACKKNIFE_FOLD_COUNT - 1, significance_level / 2)
        return np.sqrt(seed_quantile**2 * seed_variance + image_quantile**2 * image_variance)

    def compute_p_value(self) -> Array:
        """Return the lowest significance level whose interval excludes zero, by bisection, shape (n_metrics,)."""
        log_low = np.full_like(self.value, _MIN_LOG_P_VALUE)
        log_high = np.zeros_like(self.value)
        for _ in range(_BISECTION_STEP_COUNT):
            log_middle = (log_low + log_high) / 2
            excludes_zero = self.compute_margin(np.exp(log_middle)) < np.abs(self.value)
            log_low = np.where(excludes_zero, log_low, log_middle)
            log_high = np.where(excludes_zero, log_middle, log_high)
        return np.exp(log_high)


class MultiSeedComparison(DetectorComparison):
    """A comparison of `detectors` on the mean of several OOD sets, which also treats the seeds as a random sample.

    `pools_by_seed` has, for each seed, one pool per set. An ID image is in the same fold in every pool, so the
    jackknife accounts for the ID images that the pools share.
    """

    def __init__(self, pools_by_seed: Sequence[Sequence[Pool]], detectors: Sequence[str | Detector] | None) -> None:
        super().__init__(min(pools_by_seed[0], key=len), detectors)
        self._pools_by_seed = pools_by_seed
        self._estimates: dict[int, SeedEstimate] = {}

    def _average_over_sets(self, detector_indices: Sequence[int], statistic: str) -> Array:
        """Return the mean of `statistic` over the sets, shape (len(detector_indices), n_seeds, ...)."""
        means_by_seed = []
        for pools in self._pools_by_seed:  # One seed at a time, because only a few runs fit in memory.
            means = []
            for index in track_progress(detector_indices, f"Resampling {pools[0].run.title}", "detectors"):
                values_by_set = [get_or_compute_statistic(pool, self.detectors[index], statistic) for pool in pools]
                means.append(np.mean(values_by_set, axis=0))
            means_by_seed.append(means)
        return np.array(means_by_seed).swapaxes(0, 1)

    @locked_cached_property
    def metric_values(self) -> Array:
        """The mean of each metric over sets and seeds, shape (n_detectors, n_metrics)."""
        return self._average_over_sets(range(len(self.detectors)), "metrics").mean(axis=1)

    def _prepare_resamples(self, index_groups: Iterable[Sequence[int]]) -> None:
        missing_indices = sorted(set().union(*index_groups) - self._estimates.keys())
        if not missing_indices:
            return
        metrics = self._average_over_sets(missing_indices, "metrics")
        replicates = self._average_over_sets(missing_indices, "jackknife")
        self._estimates |= {
            index: SeedEstimate(metrics[row], replicates[row]) for row, index in enumerate(missing_indices)
        }

    def _compute_interval(self, index: int) -> Array:
        return compute_logit_interval(self.metric_values[index], self._estimates[index].compute_margin())

    def compute_difference(self, first: int, second: int) -> Array:
        """Return the difference between two detectors, its bounds and its p-value, shape (4, n_metrics)."""
        self._prepare_resamples([(first, second)])
        estimate = self._estimates[first] - self._estimates[second]
        differences = estimate.value
        margins = estimate.compute_margin()
        return np.array([differences, differences - margins, differences + margins, estimate.compute_p_value()])

    def get_test_name(self, first: int, second: int) -> str:
        """Return the name of the test, which depends only on the number of seeds."""
        return "images and seeds" if len(self._pools_by_seed) > 1 else "jackknife"


def build_comparison(
    workspace: Workspace,
    ood: str,
    model: str | None,
    detectors: Sequence[str | Detector] | None = None,
    metric: str = "auroc",
    over_seeds: bool = False,
) -> DetectorComparison:
    """Return the comparison of `detectors` on the OOD set or group `ood`.

    Seeds are treated as a random sample for a group, or with `over_seeds`. A full-spectrum `metric` adds the shifted
    sets to the ID images.
    """
    check_metric_name(metric, list_metric_names(workspace, METRIC_NAMES))
    groups = workspace.study.groups
    pools_by_set = [workspace.prepare_seed_pools(name, model) for name in groups.get(ood, [ood])]
    if metric.startswith(FULL_SPECTRUM_PREFIX):
        pools_by_set = [list(map(workspace.get_full_spectrum_pool, pools)) for pools in pools_by_set]
    if over_seeds or ood in groups:
        pools_by_seed = list(zip(*pools_by_set, strict=True))
        return MultiSeedComparison(pools_by_seed, detectors)
    return DetectorComparison(pools_by_set[0], detectors)


def compute_gains(
    workspace: Workspace,
    first: str | Detector,
    second: str | Detector | None = None,
    model: str | None = None,
    metric: str = "auroc",
) -> pd.DataFrame:
    """Test `metric` of `first` minus that of `second` (default: each other detector) on every OOD set and group."""
    if not workspace.list_pool_names("ood"):
        raise InvalidInputError("A gain needs a set that is known to be OOD. Add one under [data.ood].")
    run = workspace.prepare_run(model)
    detector = run.get_detector(first)
    candidates = run.select_detectors(None if second is None else [second])
    baselines = [candidate for candidate in candidates if candidate.label != detector.label]
    if not baselines:
        raise InvalidInputError(f'There is no other detector to compare with "{detector.label}".')
    base_metric = metric.removeprefix(FULL_SPECTRUM_PREFIX)
    frames = []
    for ood_name in list_ood_sets_and_groups(workspace):
        comparison = build_comparison(workspace, ood_name, model, [detector, *baselines], metric, over_seeds=True)
        tests = pd.concat([comparison.run_paired_test(0, index) for index in range(1, len(baselines) + 1)])
        rows = tests[tests["metric"] == base_metric].drop(columns=["metric", "test"])
        rows.insert(0, "against", [baseline.label for baseline in baselines])
        rows.insert(0, "ood", ood_name)
        corrected_p_values = apply_holm_correction(rows["p_value"].to_numpy())
        frames.append(rows.assign(p_corrected=corrected_p_values))
    return pd.concat(frames, ignore_index=True)


def describe_group_leaders(
    workspace: Workspace, table: pd.DataFrame, model: str, metric: str = "auroc", name_column: str = "title"
) -> list[str]:
    """Return one sentence per group in the metrics `table` of `model`, on the test between its two best detectors.

    `name_column` is the column that names the detectors. Testing the best against the runner-up needs no
    multiple-comparison correction, because the test is two-sided.
    """
    check_metric_name(metric, list_metric_names(workspace, METRIC_NAMES))
    metric_index = METRIC_NAMES.index(metric.removeprefix(FULL_SPECTRUM_PREFIX))
    sentences = []
    for group_name, group_rows in table[table["is_group"]].groupby("ood", sort=False):
        rows = select_comparable_rows(group_rows)
        values = to_higher_is_better(rows[metric].to_numpy(), metric)
        top_rows = rows.iloc[np.argsort(-values, kind="stable")[:2]]
        comparison = build_comparison(workspace, group_name, model, top_rows["detector"].tolist(), metric)
        if len(top_rows) < 2 or not comparison.has_intervals:
            continue
        *difference_and_bounds, p_value = comparison.compute_difference(0, 1)[:, metric_index]
        percentage_points = to_higher_is_better(100 * np.array(difference_and_bounds), metric)
        low, difference, high = np.sort(percentage_points) + 0  # Adding 0 converts -0.0 to 0.0.
        sampled_units = "images and seeds" if top_rows["seeds"].max() > 1 else "images, with one seed"
        conclusion = "is significant" if p_value < SIGNIFICANCE_LEVEL else "is not significant"
        best_name, runner_up_name = top_rows[name_column]
        sentences.append(
            f"On {group_name}, {best_name} leads {runner_up_name} by {difference:.2f} points of "
            f"{get_metric_title(metric)}, which {conclusion} "
            f"(95% confidence interval over {sampled_units}: {low:.2f} to {high:.2f})."
        )
    return sentences
