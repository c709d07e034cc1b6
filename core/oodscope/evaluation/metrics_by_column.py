"""Each detector's metrics for each value of a column, with counts and confidence intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from oodscope.detectors import Detector
from oodscope.detectors.introspection import is_transductive
from oodscope.evaluation.binning import BinnedColumn
from oodscope.evaluation.image_columns import bin_pool_column, check_column_name, list_column_names
from oodscope.evaluation.slices import DEFAULT_FALSE_ALARM_RATE, compute_threshold_errors
from oodscope.evaluation.statistics.intervals import (
    Z_CRITICAL_95,
    compute_bootstrap_metrics,
    compute_delong_standard_error,
    compute_logit_interval,
    compute_placements,
)
from oodscope.evaluation.statistics.proportions import compute_newcombe_interval, compute_wilson_interval
from oodscope.experiment import Pool, Workspace
from oodscope.numerics.metrics import METRIC_NAMES, DetectionCurve
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import check_cancelled, track_progress

MAX_VALUE_COUNT = 2000
# With fewer ID or OOD images than this, DeLong's variance is unreliable.
MIN_DELONG_IMAGE_COUNT = 30


def build_table_by_column(workspace: Workspace, column: str, model: str | None, with_bootstrap: bool) -> pd.DataFrame:
    """Return one row per model, OOD set that has `column`, value and detector. `Results.table` lists the columns."""
    ood_names = workspace.list_pool_names("ood")
    if not ood_names:
        raise InvalidInputError("Metrics need a set that is known to be OOD. Add one under [data.ood].")
    frames = []
    for model_name in [workspace.get_model(model).name] if model else workspace.models:
        pools_by_set = [workspace.prepare_seed_pools(name, model_name) for name in ood_names]
        check_column_name(column, [seed_pools[0] for seed_pools in pools_by_set])
        for seed_pools in pools_by_set:
            if column in list_column_names(seed_pools[0]):
                frames.append(_evaluate_set(workspace, seed_pools, column, with_bootstrap))
    # A score file that belongs to no model is evaluated under each of them.
    table = pd.concat(frames).drop_duplicates(["model", "detector", "ood", column])
    return table.reset_index(drop=True)


def _evaluate_set(workspace: Workspace, seed_pools: Sequence[Pool], column: str, with_bootstrap: bool) -> pd.DataFrame:
    """Return the rows of one OOD set under one model, by value and then by decreasing AUROC."""
    pool = seed_pools[0]
    bins = bin_pool_column(pool, column)
    if len(bins.labels) > MAX_VALUE_COUNT:
        raise InvalidInputError(
            f'by="{column}" has {len(bins.labels):,} values, and the limit is {MAX_VALUE_COUNT:,}. Choose a column '
            "that groups the images."
        )
    if not pool.run.detectors:
        raise InvalidInputError(f'No detector of the study can run on model "{pool.run.name}".')
    frames = []
    for label, detector in track_progress(list(pool.run.detectors.items()), f"Evaluating {pool.name}", "detectors"):
        score_file_name = workspace.get_shared_score_file_name(detector)
        detector_pools = seed_pools[:1] if score_file_name else seed_pools
        keys = {"model": score_file_name or pool.run.name, "detector": label, "ood": pool.name, column: bins.labels}
        metrics = _evaluate_detector(detector_pools, detector, bins, with_bootstrap)
        frame = pd.DataFrame(keys).join(metrics)
        frames.append(frame.assign(seeds=len(detector_pools), uses_pool=is_transductive(detector)))
    table = pd.concat(frames)
    return table.iloc[np.lexsort((-table["auroc"], table["uses_pool"], table.index))]


def _evaluate_detector(
    seed_pools: Sequence[Pool], detector: Detector, bins: BinnedColumn, with_bootstrap: bool
) -> pd.DataFrame:
    """Return the counts, metrics and error rates of `detector` in each of `bins`, as means over `seed_pools`."""
    scores = np.array([pool.scores(detector) for pool in seed_pools])
    table = compute_bin_metrics(scores, bins.codes, seed_pools[0].id_count, with_bootstrap)
    errors = np.mean([compute_threshold_errors(pool, detector, DEFAULT_FALSE_ALARM_RATE) for pool in seed_pools], 0)
    is_ood = seed_pools[0].is_target
    for name, count_column, mask in (("miss_rate", "ood_images", is_ood), ("false_alarm_rate", "id_images", ~is_ood)):
        error_counts = np.bincount(bins.codes[mask], errors[mask], minlength=len(table))
        image_counts = table[count_column].to_numpy()
        rates = error_counts / np.where(image_counts, image_counts, np.nan)
        table[name] = rates
        table[f"{name}_low"], table[f"{name}_high"] = compute_wilson_interval(rates, image_counts)
    return table


def compute_bin_metrics(scores: Array, codes: Array, id_count: int, with_bootstrap: bool = False) -> pd.DataFrame:
    """Return one row of counts and metrics per bin. A bin without ID or OOD images is compared with all of those.

    `scores` has shape (n_seeds, n_images) and `codes` shape (n_images,), both with the `id_count` ID images first.
    """
    bin_count = int(codes.max()) + 1
    id_scores, ood_scores = np.split(scores, [id_count], axis=1)
    id_groups = _split_by_bin(id_scores, codes[:id_count], bin_count)
    ood_groups = _split_by_bin(ood_scores, codes[id_count:], bin_count)
    rows = []
    for id_group, ood_group in zip(id_groups, ood_groups, strict=True):
        check_cancelled()
        row = {"id_images": id_group.shape[1], "ood_images": ood_group.shape[1], "compared_with": "same value"}
        if not id_group.size:
            id_group = id_scores
            row["compared_with"] = "all ID"
        if not ood_group.size:
            ood_group = ood_scores
            row["compared_with"] = "all OOD"
        rows.append(row | _evaluate_scores(id_group, ood_group, with_bootstrap))
    table = pd.DataFrame(rows)

    needs_score_interval = table["auroc_low"].isna()
    id_counts = table["id_images"].replace(0, id_count)
    ood_counts = table["ood_images"].replace(0, ood_scores.shape[1])
    bounds = compute_newcombe_interval(table["auroc"].to_numpy(), id_counts.to_numpy(), ood_counts.to_numpy())
    table.loc[needs_score_interval, ["auroc_low", "auroc_high"]] = bounds.T[needs_score_interval]
    return table


def _split_by_bin(scores: Array, codes: Array, bin_count: int) -> list[Array]:
    bin_ends = np.bincount(codes, minlength=bin_count).cumsum()
    return np.split(scores[:, np.argsort(codes, stable=True)], bin_ends[:-1], axis=1)


def _evaluate_scores(id_scores: Array, ood_scores: Array, with_bootstrap: bool) -> dict[str, float]:
    """Return each metric's mean over the seeds on axis 0. The AUROC's bounds are NaN if DeLong's method fails."""
    seed_pairs = list(zip(id_scores, ood_scores, strict=True))
    values = np.mean([DetectionCurve.from_scores(*pair).compute_metrics() for pair in seed_pairs], axis=0)
    id_count = id_scores.shape[1]
    smaller_count = min(id_count, ood_scores.shape[1])
    bounds = np.full((2, len(METRIC_NAMES)), np.nan)
    if with_bootstrap and smaller_count > 1:
        resamples = np.mean([compute_bootstrap_metrics(*pair) for pair in seed_pairs], axis=0)
        bounds[:, 1:] = np.quantile(resamples[:, 1:], [0.025, 0.975], axis=0)
    if smaller_count >= MIN_DELONG_IMAGE_COUNT:
        placements = np.mean([compute_placements(*pair) for pair in seed_pairs], axis=0)
        margin = Z_CRITICAL_95 * compute_delong_standard_error(placements, id_count)
        if margin:
            bounds[:, 0] = compute_logit_interval(values[0], np.array(margin))
    row = {}
    for metric, value, (low, high) in zip(METRIC_NAMES, values, bounds.T, strict=True):
        row[metric] = value
        if with_bootstrap or metric == "auroc":
            row |= {f"{metric}_low": low, f"{metric}_high": high}
    return row
