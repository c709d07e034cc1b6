"""Metrics for each seed, their means over seeds, and Wilcoxon tests between detectors."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from oodscope.detectors import Detector, NeighborDetector
from oodscope.detectors.grid import get_tuned_values
from oodscope.detectors.introspection import is_transductive
from oodscope.experiment import Model, Pool, Workspace
from oodscope.experiment.plan import Plan
from oodscope.numerics.metrics import FAILURE_METRIC_NAMES, METRIC_NAMES
from oodscope.runtime.errors import InvalidInputError, NotReadyError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import track_progress

SIGNIFICANCE_LEVEL = 0.05
MIN_WILCOXON_SEED_COUNT = 6  # With fewer seeds, a two-sided Wilcoxon test cannot reach p < 0.05.
FULL_SPECTRUM_PREFIX = "fs_"  # Marks a metric for which the covariate-shifted sets count as ID.
METRIC_TITLES = {"auroc": "AUROC", "aupr": "AUPR", "fpr95": "FPR95", "fpr95_id_positive": "FPR95 (ID positive)"}
_CLASSIFIER_METRIC_TITLES = {"aurc": "AURC", "aurc_ood": "AURC with OOD", "accuracy": "ID accuracy"}
_ALL_METRIC_NAMES = (*METRIC_NAMES, *FAILURE_METRIC_NAMES, "accuracy")


def get_metric_title(metric: str) -> str:
    """Return the column heading for `metric`, such as "FS AUROC" for "fs_auroc"."""
    base_metric = metric.removeprefix(FULL_SPECTRUM_PREFIX)
    title = (METRIC_TITLES | _CLASSIFIER_METRIC_TITLES)[base_metric]
    return title if base_metric == metric else f"FS {title}"


def to_higher_is_better(values: Any, metric: str) -> Any:
    """Return `values`, negated if lower values of `metric` are better."""
    is_lower_better = metric.removeprefix(FULL_SPECTRUM_PREFIX).startswith(("fpr", "aurc"))
    return -values if is_lower_better else values


def list_metric_names(workspace: Workspace, names: Sequence[str] = _ALL_METRIC_NAMES) -> list[str]:
    """Return `names`, followed by their full-spectrum variants if the study has shifted sets."""
    if not workspace.study.shifted_set_names:
        return list(names)
    return [*names, *(FULL_SPECTRUM_PREFIX + name for name in names)]


def list_ood_sets_and_groups(workspace: Workspace) -> list[str]:
    """Return the names in table order: each group's sets followed by the group, and then the ungrouped OOD sets."""
    names = []
    for group_name, set_names in workspace.study.groups.items():
        names += [*set_names, group_name]
    names += workspace.list_pool_names("ood")
    return list(dict.fromkeys(names))


def _compute_all_metrics(workspace: Workspace, pool: Pool, detector: Detector) -> dict[str, float | None]:
    """Return each metric of `list_metric_names` for `detector` on `pool`."""
    evaluated_pools = [pool]
    if workspace.study.shifted_set_names:
        evaluated_pools.append(workspace.get_full_spectrum_pool(pool))
    values: list[float | None] = []
    for evaluated_pool in evaluated_pools:
        values.extend(evaluated_pool.compute_metrics(detector))
        values.extend(evaluated_pool.compute_failure_metrics(detector))
        values.append(evaluated_pool.accuracy)
    return dict(zip(list_metric_names(workspace), values, strict=True))


def metrics_by_seed(workspace: Workspace, model: str | None = None) -> pd.DataFrame:
    """Return one row of metrics per model, seed, detector, and OOD set or group, for `model` (default: all models).

    Precomputed scores that belong to no model appear once, with their file's name as the model.
    """
    if not workspace.list_pool_names("ood"):
        raise InvalidInputError("Metrics need a set that is known to be OOD. Add one under [data.ood].")
    Plan(job for run in workspace.list_runs(model) for job in workspace.build_scoring_jobs(run, "ood")).run()
    metrics = list_metric_names(workspace)
    classifier_metrics = [name for name in metrics if name.removeprefix(FULL_SPECTRUM_PREFIX) not in METRIC_NAMES]
    group_by_set = {name: group for group, set_names in workspace.study.groups.items() for name in set_names}
    model_rows = []
    score_file_rows = {}
    for pool in workspace.list_pools("ood", model=model):
        run = pool.run
        if not run.detectors:
            reasons = " ".join(f"{label}: {reason}" for label, reason in run.unsupported_detectors.items())
            raise InvalidInputError(f'No detector of the study can run on model "{run.name}". {reasons}')
        for label, detector in run.detectors.items():
            row = {
                "model": run.name,
                "detector": label,
                "ood": pool.name,
                "seed": run.seed,
                "uses_pool": is_transductive(detector),
                **_compute_all_metrics(workspace, pool, detector),
                "group": group_by_set.get(pool.name, ""),
                "is_group": False,
                "title": detector.attachments.title or label,
                "chosen": ", ".join(f"{name}={value}" for name, value in get_tuned_values(detector).items()),
            }
            score_file_name = workspace.get_shared_score_file_name(detector)
            if score_file_name:
                empty_columns = dict.fromkeys(["seed", *classifier_metrics])
                score_file_rows[label, pool.name] = row | empty_columns | {"model": score_file_name}
            else:
                model_rows.append(row)
    frame = pd.DataFrame([*model_rows, *score_file_rows.values()])
    frame = frame.astype(dict.fromkeys(metrics, float))
    frame = frame.astype({"seed": "Int64" if score_file_rows else int})
    return _append_group_means(frame, metrics) if group_by_set else frame


def _append_group_means(frame: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """Return `frame` with added rows that average `metrics` over the OOD sets of each group."""
    key_columns = [name for name in frame.columns if name not in (*metrics, "ood")]
    grouped_sets = frame[frame["group"] != ""]
    means = grouped_sets.groupby(key_columns, sort=False, dropna=False, as_index=False)[metrics].mean()
    return pd.concat([frame, means.assign(ood=means["group"], is_group=True)], ignore_index=True)


def build_metrics_table(workspace: Workspace, model: str | None = None) -> pd.DataFrame:
    """Return each metric's mean over seeds, its standard deviation (`_sd`) and its Wilcoxon star (`_star`)."""
    by_seed = metrics_by_seed(workspace, model)
    grouped = by_seed.groupby(["model", "detector", "ood"], sort=False)

    def aggregate_over_seeds(metrics: list[str]) -> pd.DataFrame:
        standard_deviations = grouped[metrics].std().add_suffix("_sd")
        return grouped[metrics].mean().join(standard_deviations)

    table = aggregate_over_seeds(list(METRIC_NAMES))
    table[[f"{metric}_star" for metric in METRIC_NAMES]] = False
    for (model_name, ood_name), rows in by_seed.groupby(["model", "ood"], sort=False):
        if model_name not in workspace.models or get_wilcoxon_skip_reason(workspace.get_model(model_name)):
            continue
        for metric in METRIC_NAMES:
            values = select_comparable_rows(rows).pivot(index="seed", columns="detector", values=metric)
            best_index = find_significant_best(to_higher_is_better(values.to_numpy(), metric))
            if best_index is not None:
                table.loc[(model_name, values.columns[best_index], ood_name), f"{metric}_star"] = True
    other_metrics = aggregate_over_seeds([name for name in list_metric_names(workspace) if name not in METRIC_NAMES])
    other_columns = [
        grouped.agg(seeds=("seed", "size")),
        other_metrics[["accuracy"]],
        grouped[["uses_pool"]].first(),
        other_metrics.drop(columns="accuracy"),
        grouped[["group", "is_group", "title"]].first(),
        grouped["chosen"].agg(lambda tuned_values: "; ".join(filter(None, tuned_values))),
    ]
    table = table.join(other_columns).reset_index()
    model_indices, _ = pd.factorize(table["model"])
    ood_indices = table["ood"].map(list_ood_sets_and_groups(workspace).index)
    order = np.lexsort((-table["auroc"], table["uses_pool"], ood_indices, model_indices))
    return table.iloc[order].reset_index(drop=True)


def select_comparable_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` that compete for best: those of inductive detectors, or all if every one is transductive.

    Transductive detectors are ranked separately, because they also see the other test images.
    """
    return rows if rows["uses_pool"].all() else rows[~rows["uses_pool"]]


def rank_detectors(pool: Pool) -> list[Detector]:
    """Return the run's detectors by decreasing AUROC on `pool`, or its default detector if it supports none."""
    if not pool.run.detectors:
        return [pool.run.default_detector]
    return sorted(pool.run.detectors.values(), key=lambda detector: -pool.compute_metrics(detector)[0])


def summarize_metrics_table(table: pd.DataFrame, metric: str = "auroc") -> str:
    """Return sentences that name the best detectors by `metric` in one model's metrics `table`."""

    def describe_best(rows: pd.DataFrame) -> str:
        means = rows.groupby("detector", sort=False)[metric].mean()
        best_index = to_higher_is_better(means.to_numpy(), metric).argmax()
        return f"{means.index[best_index]} ({means.iloc[best_index]:.3f})"

    set_rows = table[~table["is_group"]]
    comparable_rows = select_comparable_rows(table)
    sentences = [f"Best {get_metric_title(metric)} on average: {describe_best(select_comparable_rows(set_rows))}."]
    for group_name, rows in comparable_rows[comparable_rows["is_group"]].groupby("ood", sort=False):
        sentences.append(f"On {group_name}: {describe_best(rows)}.")
    if len(comparable_rows) < len(table):
        transductive_rows = set_rows[set_rows["uses_pool"]]
        sentences.append(f"Best transductive detector, ranked separately: {describe_best(transductive_rows)}.")
    accuracy = table["accuracy"].iloc[0]
    if not np.isnan(accuracy):
        sentences.append(f"The model classifies {accuracy:.1%} of ID images correctly.")
    return " ".join(sentences)


def find_significant_best(values: Array) -> int | None:
    """Return the column of `values`, shape (n_seeds, n_detectors), that has the highest mean.

    Return None unless a Wilcoxon signed-rank test separates that column from every other.
    """
    from scipy.stats import wilcoxon

    best_index = int(values.mean(axis=0).argmax())
    differences = values[:, [best_index]] - np.delete(values, best_index, axis=1)
    if not differences.size:
        return None
    # The closest competitor is the most likely to fail the test, so it is tested first.
    for seed_differences in sorted(differences.T, key=np.sum):
        is_significant = seed_differences.any() and wilcoxon(seed_differences).pvalue < SIGNIFICANCE_LEVEL
        if not is_significant:
            return None
    return best_index


def get_wilcoxon_skip_reason(model: Model) -> str | None:
    """Return why the seeds of `model` do not allow a Wilcoxon test, or None if they do."""
    seed_count = len(model.spec.seeds)
    if seed_count < MIN_WILCOXON_SEED_COUNT:
        return f"No star: a Wilcoxon test needs {MIN_WILCOXON_SEED_COUNT} seeds, and this model has {seed_count}."
    if not model.spec.has_independent_seeds:
        return "No star: these seeds share the same frozen features, so they are not independent."
    return None


def k_sensitivity(
    workspace: Workspace, ood: str, model: str | None = None, detectors: Sequence[str | Detector] | None = None
) -> pd.DataFrame:
    """Return the mean and standard deviation over seeds of each neighbour detector's metrics on `ood`, at each K."""
    frames = []
    is_transductive_by_label = {}
    for pool in track_progress(workspace.prepare_seed_pools(ood, model), "K sensitivity", "seeds"):
        pool.check_ood_labels()
        for detector in pool.run.select_detectors(detectors):
            if isinstance(detector, NeighborDetector):
                frame = pd.DataFrame(pool.compute_metrics_by_k(detector), columns=list(METRIC_NAMES))
                frames.append(frame.assign(detector=detector.label, k=frame.index + 1))
                is_transductive_by_label[detector.label] = is_transductive(detector)
    by_seed = pd.concat(frames) if frames else pd.DataFrame(columns=["detector", "k", *METRIC_NAMES])
    summary = aggregate_mean_and_std(by_seed, ["detector", "k"])
    return summary.assign(uses_pool=summary["detector"].map(is_transductive_by_label))


def aggregate_mean_and_std(frame: pd.DataFrame, key_columns: list[str]) -> pd.DataFrame:
    """Group `frame` by `key_columns`, and return each other column's mean and standard deviation (`_sd`)."""
    grouped = frame.groupby(key_columns, sort=False)
    standard_deviations = grouped.std().add_suffix("_sd")
    return grouped.mean().join(standard_deviations).reset_index()


def training_curves(workspace: Workspace) -> pd.DataFrame:
    """Return the `loss`, `accuracy` and `seconds` of each model, seed and finished epoch."""
    rows = []
    with suppress(NotReadyError):  # Training starts only after the `id` set is held out.
        for run in workspace.list_runs():
            history = run.model.read_training_history(run.seed)
            for epoch, epoch_metrics in enumerate(history, start=1):
                rows.append({"model": run.name, "seed": run.seed, "epoch": epoch, **epoch_metrics})
    return pd.DataFrame(rows, columns=["model", "seed", "epoch", "loss", "accuracy", "seconds"])
