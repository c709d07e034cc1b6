"""95% confidence intervals and paired tests over the images of one pool.

With several seeds, they apply to the mean over those seeds, and all seeds use the same resamples.

For independent scores, AUROC uses DeLong's variance and the other metrics use a bootstrap. A transductive score
depends on the image's neighbours, which would make both intervals too narrow. Such detectors use a grouped jackknife,
which omits each of 20 folds in turn and scores the remaining images again. On a pool above `MAX_BOOTSTRAP_POOL_SIZE`,
all detectors use the jackknife, because its 20 folds are much cheaper than 1,000 resamples.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors import Detector, scoring
from oodscope.detectors.introspection import is_transductive
from oodscope.detectors.outputs_cache import subsample_pool
from oodscope.detectors.reference import Reference
from oodscope.evaluation.metrics_table import SIGNIFICANCE_LEVEL, to_higher_is_better
from oodscope.experiment import Pool
from oodscope.numerics.metrics import (
    METRIC_NAMES,
    DetectionCurve,
    check_metric_name,
    compute_metrics,
    compute_percentile_ranks,
)
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property
from oodscope.runtime.parallel import map_blocks
from oodscope.runtime.progress import track_progress

# A pool, or the same pool under each of a model's seeds.
SeedPools = Pool | Sequence[Pool]

BOOTSTRAP_RESAMPLE_COUNT = 1000
JACKKNIFE_FOLD_COUNT = 20
MAX_BOOTSTRAP_POOL_SIZE = 100_000
Z_CRITICAL_95 = 1.959964
T_CRITICAL_95 = 2.093024  # Student's t with `JACKKNIFE_FOLD_COUNT - 1` degrees of freedom
_INTERVAL_QUANTILES = (0.025, 0.975)
# A large pool uses the jackknife only if each fold has this many ID images and this many OOD images.
_MIN_IMAGES_PER_FOLD = 100
# These bound the memory of a block of resamples. Each block has its own seed, so changing them changes the results.
_MAX_WEIGHTS_PER_BLOCK = 200_000
_MAX_RESAMPLES_PER_BLOCK = 250
_MAX_LOGIT_MARGIN = 30
_MIN_STANDARD_ERROR = 1e-12


def validate_seed_pools(pools: SeedPools) -> Sequence[Pool]:
    """Return `pools` as a sequence, after checking that each has the OOD labels that metrics need."""
    seed_pools = [pools] if isinstance(pools, Pool) else pools
    for pool in seed_pools:
        pool.check_ood_labels()
    return seed_pools


def compute_placements(id_scores: Scores, ood_scores: Scores) -> Array:
    """Return DeLong's placement values, shape (n_id + n_ood,): each score's rank in the other set, ID images first."""
    return np.r_[compute_percentile_ranks(id_scores, ood_scores), compute_percentile_ranks(ood_scores, id_scores)]


def compute_delong_standard_error(placements: Array, id_count: int) -> float:
    """Return the standard error of an AUROC from its `placements`, the first `id_count` of which are of ID images.

    A mean or difference of placements gives the standard error of the same mean or difference of AUROCs.
    """
    variance = sum(values.var(ddof=1) / len(values) for values in np.split(placements, [id_count]))
    return float(np.sqrt(variance))


def compute_bootstrap_metrics(id_scores: Scores, ood_scores: Scores) -> Array:
    """Return the metrics of each stratified bootstrap resample, shape (n_resamples, n_metrics).

    The resamples depend only on the numbers of scores, so the results of any two detectors are paired.
    """
    id_count = len(id_scores)
    ood_count = len(ood_scores)
    pool_size = id_count + ood_count

    def evaluate_block(block: slice) -> Array:
        rng = np.random.default_rng(block.start)
        weights = np.empty((block.stop - block.start, pool_size), np.int32)
        for resample_weights in weights:
            id_indices = rng.integers(id_count, size=id_count)
            ood_indices = rng.integers(id_count, pool_size, ood_count)
            resample_weights[:] = np.bincount(np.concatenate([id_indices, ood_indices]), minlength=pool_size)
        return DetectionCurve.from_scores(id_scores, ood_scores, weights).compute_metrics()

    block_size = int(np.clip(_MAX_WEIGHTS_PER_BLOCK // pool_size, 1, _MAX_RESAMPLES_PER_BLOCK))
    return map_blocks(evaluate_block, BOOTSTRAP_RESAMPLE_COUNT, block_size)


def compute_jackknife_metrics(is_ood: Array, score_subset: Callable[[Array], Scores]) -> Array:
    """Return the metrics with each fold omitted, shape (n_folds, n_metrics).

    `score_subset(indices)` must score the images at `indices` as if they were the entire pool.
    """
    # Stratify the folds: shuffle the ID images and the OOD images separately, and assign them round-robin.
    random_keys = np.random.default_rng(0).random(len(is_ood))
    shuffled_indices = np.lexsort((random_keys, is_ood))
    fold_indices = np.empty(len(is_ood), int)
    fold_indices[shuffled_indices] = np.arange(len(is_ood)) % JACKKNIFE_FOLD_COUNT
    replicates = []
    for omitted_fold in range(JACKKNIFE_FOLD_COUNT):
        indices = np.flatnonzero(fold_indices != omitted_fold)
        replicates.append(compute_metrics(score_subset(indices), is_ood[indices]))
    return np.array(replicates)


def build_subset_scorer(detector: Detector, reference: Reference, pool: Outputs) -> Callable[[Array], Scores]:
    """Return a function that scores the images at given indices of `pool` as if they were the entire pool."""
    if is_transductive(detector):
        return lambda indices: scoring.compute_scores(detector, reference, subsample_pool(pool, indices))
    scores = scoring.compute_scores(detector, reference, pool)
    return lambda indices: scores[indices]


def compute_jackknife_standard_error(replicates: Array) -> Array:
    """Return each metric's standard error from jackknife `replicates`, shape (n_folds, n_metrics)."""
    return np.sqrt((JACKKNIFE_FOLD_COUNT - 1) * replicates.var(axis=0))


def compute_logit_interval(values: Array, margins: Array) -> Array:
    """Return the lower and upper confidence bounds of `values`, shape (2, ...), given their `margins` of error.

    The margins are applied on the logit scale (the delta method), which keeps the bounds between 0 and 1.
    """
    is_interior = (values > 0) & (values < 1)
    interior_values = np.where(is_interior, values, 0.5)
    logit_margins = np.minimum(margins / (interior_values * (1 - interior_values)), _MAX_LOGIT_MARGIN)
    inverse_odds = (1 - interior_values) / interior_values
    logit_bounds = 1 / (1 + inverse_odds * np.exp([logit_margins, -logit_margins]))
    linear_bounds = np.clip([values - margins, values + margins], 0, 1)
    return np.where(is_interior, logit_bounds, linear_bounds)


def compute_independent_intervals(auroc: Array, placements: Array, id_count: int, bootstrap_metrics: Array) -> Array:
    """Return confidence bounds, shape (2, n_metrics): DeLong's for `auroc`, and bootstrap percentiles for the rest."""
    bounds = np.quantile(bootstrap_metrics, _INTERVAL_QUANTILES, axis=0)
    auroc_margin = Z_CRITICAL_95 * compute_delong_standard_error(placements, id_count)
    bounds[:, 0] = compute_logit_interval(auroc, np.array(auroc_margin))
    return bounds


def apply_holm_correction(p_values: Array) -> Array:
    """Return `p_values`, shape (n_tests,), adjusted for multiple comparisons by Holm's method."""
    order = np.argsort(p_values)
    multipliers = np.arange(len(p_values), 0, -1)
    corrected_p_values = np.empty(len(p_values))
    corrected_p_values[order] = np.maximum.accumulate(p_values[order] * multipliers).clip(max=1)
    return corrected_p_values


def get_or_compute_statistic(pool: Pool, detector: Detector, statistic: str) -> Array:
    """Return the cached `statistic` of `detector` on `pool`: "metrics", "placements", "bootstrap" or "jackknife"."""
    if statistic == "metrics":
        return pool.compute_metrics(detector)

    def compute_statistic() -> Array:
        if statistic == "jackknife":
            score_subset = build_subset_scorer(pool.run.resolve_detector(detector), pool.reference, pool.outputs)
            return compute_jackknife_metrics(pool.is_target, score_subset)
        compute = {"placements": compute_placements, "bootstrap": compute_bootstrap_metrics}[statistic]
        id_scores, ood_scores = pool.split(pool.scores(detector))
        return compute(id_scores, ood_scores)

    return pool.cache.get_or_compute_array(statistic, compute_statistic, pool.cache.get_scores_key(detector))


class DetectorComparison:
    """Confidence intervals and paired tests for `detectors` on one pool, averaged over its seeds.

    Attributes:
        detectors: The resolved detectors. Methods identify a detector by its index in this list.
        has_intervals: Whether the pool has at least two ID images and two OOD images.
    """

    def __init__(self, pools: SeedPools, detectors: Sequence[str | Detector] | None) -> None:
        self._pools = validate_seed_pools(pools)
        pool = self._pools[0]
        smaller_set_size = min(pool.id_count, len(pool.target_set))
        self.detectors = pool.run.select_detectors(detectors)
        self.has_intervals = smaller_set_size > 1
        self._pool_name = pool.name
        self._id_count = pool.id_count
        has_large_folds = smaller_set_size >= _MIN_IMAGES_PER_FOLD * JACKKNIFE_FOLD_COUNT
        self._is_large_pool = len(pool) > MAX_BOOTSTRAP_POOL_SIZE and has_large_folds
        # By detector index and the name of a statistic.
        self._seed_means: dict[tuple[int, str], Array] = {}

    @locked_cached_property
    def metric_values(self) -> Array:
        """The mean of each metric over seeds, shape (n_detectors, n_metrics)."""
        keys = [(index, "metrics") for index in range(len(self.detectors))]
        self._prepare_seed_means(keys)
        return np.array([self._seed_means[key] for key in keys])

    def _prepare_seed_means(self, keys: Iterable[tuple[int, str]]) -> None:
        """Add the missing `keys` to `_seed_means`, one seed at a time, because only a few runs fit in memory."""
        missing_keys = sorted(set(keys) - self._seed_means.keys())
        if not missing_keys:
            return
        totals: dict[tuple[int, str], Array] = defaultdict(lambda: np.zeros(()))
        for pool in self._pools:
            for index, statistic in track_progress(missing_keys, f"Resampling {self._pool_name}", "steps"):
                values = get_or_compute_statistic(pool, self.detectors[index], statistic)
                totals[index, statistic] = totals[index, statistic] + values
        self._seed_means |= {key: total / len(self._pools) for key, total in totals.items()}

    def uses_jackknife(self, *detector_indices: int) -> bool:
        """Return whether an interval or test that involves `detector_indices` uses the jackknife."""
        return self._is_large_pool or any(is_transductive(self.detectors[index]) for index in detector_indices)

    def _prepare_resamples(self, index_groups: Iterable[Sequence[int]]) -> None:
        """Compute the statistics that are needed to compare the detectors within each of `index_groups`."""
        keys: list[tuple[int, str]] = []
        for detector_indices in index_groups:
            statistics = ["jackknife"] if self.uses_jackknife(*detector_indices) else ["bootstrap", "placements"]
            keys += product(detector_indices, statistics)
        self._prepare_seed_means(keys)

    def compute_confidence_bounds(self) -> Array:
        """Return the lower and upper bounds, shape (n_detectors, 2, n_metrics), or NaN without `has_intervals`."""
        detector_indices = range(len(self.detectors))
        if not self.has_intervals:
            return np.full((len(detector_indices), 2, len(METRIC_NAMES)), np.nan)
        self._prepare_resamples([index] for index in detector_indices)
        return np.array([self._compute_interval(index) for index in detector_indices])

    def _compute_interval(self, index: int) -> Array:
        """Return the confidence bounds of the detector at `index`, shape (2, n_metrics)."""
        if self.uses_jackknife(index):
            standard_errors = compute_jackknife_standard_error(self._seed_means[index, "jackknife"])
            return compute_logit_interval(self.metric_values[index], T_CRITICAL_95 * standard_errors)
        auroc = self.metric_values[index, 0]
        placements = self._seed_means[index, "placements"]
        return compute_independent_intervals(auroc, placements, self._id_count, self._seed_means[index, "bootstrap"])

    def compute_difference(self, first: int, second: int) -> Array:
        """Test the metrics of the detector at index `first` minus those at index `second`.

        Returns:
            Shape (4, n_metrics). The rows are the difference, its lower and upper bounds, and the two-sided p-value.
        """

        def subtract_statistic(statistic: str) -> Array:
            return self._seed_means[first, statistic] - self._seed_means[second, statistic]

        self._prepare_resamples([(first, second)])
        differences = self.metric_values[first] - self.metric_values[second]
        if self.uses_jackknife(first, second):
            return _run_jackknife_test(differences, subtract_statistic("jackknife"))
        result = _run_bootstrap_test(differences, subtract_statistic("bootstrap"))
        result[:, 0] = _run_delong_test(differences[0], subtract_statistic("placements"), self._id_count)
        return result

    def compute_corrected_p_values(self, best_index: int, metric_index: int) -> Array:
        """Return each detector's Holm-corrected p-value against the detector at `best_index`, shape (n_detectors,)."""
        corrected_p_values = np.ones(len(self.detectors))
        if self.has_intervals:
            other_indices = [index for index in range(len(self.detectors)) if index != best_index]
            self._prepare_resamples((best_index, index) for index in other_indices)
            p_values = [self.compute_difference(best_index, index)[-1, metric_index] for index in other_indices]
            corrected_p_values[other_indices] = apply_holm_correction(np.array(p_values))
        return corrected_p_values

    def run_paired_test(self, first: int, second: int) -> pd.DataFrame:
        """Return the frame of `paired_test` for the detectors at the indices `first` and `second`."""
        if not self.has_intervals:
            raise InvalidInputError("A paired test needs at least two ID images and two OOD images.")
        frame = pd.DataFrame(self.compute_difference(first, second).T, columns=["difference", "low", "high", "p_value"])
        frame.insert(0, "metric", METRIC_NAMES)
        return frame.assign(test=self.get_test_name(first, second))

    def get_test_name(self, first: int, second: int) -> str | list[str]:
        """Return the name of the test between the indices `first` and `second`, or one name per metric."""
        if self.uses_jackknife(first, second):
            return "jackknife"
        return ["DeLong" if metric == "auroc" else "bootstrap" for metric in METRIC_NAMES]

    def run_corrected_test(self, first: str, second: str) -> pd.DataFrame:
        """Return the paired test between the labels `first` and `second`, with a multiple-comparison correction.

        `p_corrected` accounts for the `comparisons` of the better of the two detectors with every other detector.
        """
        labels = [detector.label for detector in self.detectors]
        pair = [labels.index(first), labels.index(second)]
        frame = self.run_paired_test(*pair)
        corrected_p_values = []
        for metric_index, metric in enumerate(METRIC_NAMES):
            values = to_higher_is_better(self.metric_values[:, metric_index], metric)
            # A tie goes to the lower index, so the result does not depend on the order of the arguments.
            better_index, worse_index = sorted(pair)
            if values[worse_index] > values[better_index]:
                better_index, worse_index = worse_index, better_index
            corrected_p_values.append(self.compute_corrected_p_values(better_index, metric_index)[worse_index])
        return frame.assign(p_corrected=corrected_p_values, comparisons=len(labels) - 1)

    def rank_detectors(self, metric: str) -> pd.DataFrame:
        """Return the frame of `intervals` for `metric`."""
        check_metric_name(metric)
        if not self.detectors:
            raise InvalidInputError("A ranking needs at least one detector that can run on this model; got none.")
        metric_index = METRIC_NAMES.index(metric)
        transductive_mask = np.array([is_transductive(detector) for detector in self.detectors])
        values = self.metric_values[:, metric_index]
        bounds = self.compute_confidence_bounds()[:, :, metric_index]
        signed_values = to_higher_is_better(values, metric)
        order = np.lexsort((-signed_values, transductive_mask))
        # A transductive detector is tested against the overall best, and any other against the best inductive one.
        overall_best_index = int(signed_values.argmax())
        inductive_best_index = int(order[0])
        p_values_by_best = {
            index: self.compute_corrected_p_values(index, metric_index)
            for index in {overall_best_index, inductive_best_index}
        }
        p_values = np.where(
            transductive_mask, p_values_by_best[overall_best_index], p_values_by_best[inductive_best_index]
        )
        frame = pd.DataFrame(
            {
                "detector": [detector.label for detector in self.detectors],
                "value": values,
                "low": bounds[:, 0],
                "high": bounds[:, 1],
                "tied_with_best": p_values >= SIGNIFICANCE_LEVEL,
                "uses_pool": transductive_mask,
            }
        )
        return frame.iloc[order].reset_index(drop=True)


def _run_jackknife_test(differences: Array, replicates: Array) -> Array:
    """Return the rows of `compute_difference` from the jackknife `replicates` of `differences`."""
    from scipy.special import stdtr

    standard_errors = np.maximum(compute_jackknife_standard_error(replicates), _MIN_STANDARD_ERROR)
    margins = T_CRITICAL_95 * standard_errors
    p_values = 2 * stdtr(JACKKNIFE_FOLD_COUNT - 1, -np.abs(differences) / standard_errors)
    return np.array([differences, differences - margins, differences + margins, p_values])


def _run_bootstrap_test(differences: Array, resamples: Array) -> Array:
    """Return the rows of `compute_difference` from the bootstrap `resamples` of `differences`."""
    from scipy.special import ndtr

    tail_counts = np.minimum((resamples <= 0).sum(axis=0), (resamples >= 0).sum(axis=0))
    empirical_tails = (1 + tail_counts) / (1 + BOOTSTRAP_RESAMPLE_COUNT)
    # An empirical tail is at least 1 / 1,001, which is never significant after a correction for 30 detectors.
    # Use the normal approximation where no resample reaches zero.
    standard_errors = np.maximum(resamples.std(axis=0), _MIN_STANDARD_ERROR)
    normal_tails = ndtr(-np.abs(differences) / standard_errors)
    tails = np.where(tail_counts == 0, np.minimum(empirical_tails, normal_tails), empirical_tails)
    lower_bounds, upper_bounds = np.quantile(resamples, _INTERVAL_QUANTILES, axis=0)
    return np.array([differences, lower_bounds, upper_bounds, np.minimum(2 * tails, 1)])


def _run_delong_test(auroc_difference: float, placement_differences: Array, id_count: int) -> Array:
    """Return `auroc_difference`, its lower and upper bounds, and the two-sided p-value of DeLong's test."""
    from scipy.special import ndtr

    standard_error = max(compute_delong_standard_error(placement_differences, id_count), _MIN_STANDARD_ERROR)
    margin = Z_CRITICAL_95 * standard_error
    p_value = 2 * ndtr(-abs(auroc_difference) / standard_error)
    return np.array([auroc_difference, auroc_difference - margin, auroc_difference + margin, p_value])


def paired_test(pools: SeedPools, first: str | Detector, second: str | Detector) -> pd.DataFrame:
    """Test whether two detectors' metrics differ on the same images, without a multiple-comparison correction.

    Args:
        pools: The pool of an OOD set, or that pool under each of a model's seeds, to test the mean over those seeds.
        first: A detector or its label.
        second: The detector, or its label, whose metrics are subtracted.

    Returns:
        One row per `metric`, with the `difference`, its 95% confidence bounds `low` and `high`, the two-sided
        `p_value`, and the name of the `test`: "DeLong", "bootstrap" or "jackknife".

    Raises:
        InvalidInputError: If a pool holds an audit set, or has fewer than two ID images or two OOD images,
            or if a detector is unknown or not supported by the model.
    """
    return DetectorComparison(pools, [first, second]).run_paired_test(0, 1)


def describe_paired_test(test: pd.DataFrame, first: str, second: str) -> str:
    """Return a sentence on the AUROC row of `test`, the corrected test between the labels `first` and `second`."""
    auroc_row = test.iloc[0]
    difference = auroc_row["difference"]
    p_value = auroc_row["p_corrected"]
    evidence = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
    if auroc_row["comparisons"] > 1:
        evidence += f", after Holm's correction for {auroc_row['comparisons']} comparisons"
    if p_value >= SIGNIFICANCE_LEVEL:
        return f"On these images, the AUROCs of {first} and {second} do not differ significantly ({evidence})."
    verb = "beats" if difference > 0 else "trails"
    return f"{first} {verb} {second} by {abs(difference):.3f} AUROC, which is significant ({evidence})."


def intervals(
    pools: SeedPools, metric: str = "auroc", detectors: Sequence[str | Detector] | None = None
) -> pd.DataFrame:
    """Rank detectors by a metric, with 95% confidence intervals over the images.

    Args:
        pools: The pool of an OOD set, or that pool under each of a model's seeds, to rank by the mean over those seeds.
        metric: "auroc" (the default), "aupr", "fpr95" or "fpr95_id_positive".
        detectors: Detectors or their labels. Default: the study's.

    Returns:
        One row per `detector`, best first, with the transductive detectors (`uses_pool`) after the others. `value` is
        the metric, and `low` and `high` are its confidence bounds, which are NaN if a set has only one image.
        `tied_with_best` is true if the paired test against the best detector has p ≥ 0.05 after Holm's correction.

    Raises:
        InvalidInputError: If `metric` is unknown, if there is no detector, if a pool holds an audit set,
            or if a detector is unknown or not supported by the model.
    """
    return DetectorComparison(pools, detectors).rank_detectors(metric)
