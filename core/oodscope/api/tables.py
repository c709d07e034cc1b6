"""The tables of metrics behind `Results`, which are cached because the dashboard requests them on every rerun."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from oodscope.cache.keys import VIEWS, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.detectors import Detector
from oodscope.display.formats import TableFormat, render_table
from oodscope.evaluation.metrics_table import (
    FULL_SPECTRUM_PREFIX,
    build_metrics_table,
    get_wilcoxon_skip_reason,
    list_metric_names,
)
from oodscope.evaluation.prevalence import compute_low_prevalence_metrics
from oodscope.evaluation.reporting.column_table import render_table_by_column
from oodscope.evaluation.reporting.long_table import render_metrics_table
from oodscope.evaluation.reporting.paper_table import PaperTableLayout, render_paper_table
from oodscope.evaluation.statistics.paired_tests import build_comparison, describe_group_leaders
from oodscope.experiment import Model, Workspace
from oodscope.numerics.metrics import METRIC_NAMES

MACHINE_READABLE_FORMATS = ("csv", "json")


class MetricsTables:
    """Computes, caches and formats one workspace's tables of metrics. `Results` documents the arguments."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def _get_or_compute_frame(self, compute: Callable[[], pd.DataFrame], *key_parts: Any) -> pd.DataFrame:
        """Return the DataFrame cached under `key_parts`, calling `compute` on a cache miss."""

        def compute_columns() -> CacheEntry:
            return {str(name): column.to_numpy() for name, column in compute().items()}

        columns = self._workspace.store.get_or_compute(CacheKey(VIEWS, key_parts), compute_columns)
        return pd.DataFrame(dict(columns))

    def get_metrics(self, model: str | None) -> pd.DataFrame:
        """Return the means over seeds for `model`, or for every model if it is None."""
        return self._get_or_compute_frame(lambda: build_metrics_table(self._workspace, model), "table", model)

    def get_metrics_with_intervals(self, model: str | None, over_seeds: bool) -> pd.DataFrame:
        """Return `get_metrics(model)` with each metric's confidence bounds in `_low` and `_high` columns."""
        table = self.get_metrics(model)
        for (model_name, ood), rows in table.groupby(["model", "ood"]):
            # Rows of precomputed scores that belong to no model have their file's name in the `model` column.
            interval_model = model_name if model_name in self._workspace.models else model
            for metric in list_metric_names(self._workspace, METRIC_NAMES):
                intervals = self.get_intervals(ood, interval_model, metric, over_seeds).set_index("detector")
                bounds = intervals.loc[rows["detector"], ["low", "high"]]
                table.loc[rows.index, [f"{metric}_low", f"{metric}_high"]] = bounds.to_numpy()
        return table

    def get_intervals(self, ood: str, model: str | None, metric: str, over_seeds: bool) -> pd.DataFrame:
        """Return the detectors ranked by `metric` on the OOD set or group `ood`, with confidence intervals."""

        def rank_detectors() -> pd.DataFrame:
            comparison = build_comparison(self._workspace, ood, model, None, metric, over_seeds)
            return comparison.rank_detectors(metric.removeprefix(FULL_SPECTRUM_PREFIX))

        return self._get_or_compute_frame(rank_detectors, "intervals", ood, model, metric, over_seeds)

    def get_low_prevalence_metrics(self, ood: str, model: str | None) -> pd.DataFrame:
        """Return the transductive detectors' metrics on the OOD set `ood` at a low OOD prevalence."""

        def compute() -> pd.DataFrame:
            return compute_low_prevalence_metrics(self._workspace.prepare_seed_pools(ood, model))

        return self._get_or_compute_frame(compute, "low prevalence", ood, model)

    def get_paired_test(
        self, first: str | Detector, second: str | Detector, ood: str, model: str | None
    ) -> pd.DataFrame:
        """Return the paired test of two detectors on `ood`, corrected for comparing with all the study's detectors."""
        set_names = self._workspace.study.groups.get(ood, [ood])
        pool = self._workspace.prepare_pool(set_names[0], model)
        pair = pool.run.select_detectors([first, second])
        detectors_by_label = pool.run.detectors | {detector.label: detector for detector in pair}

        def run_test() -> pd.DataFrame:
            comparison = build_comparison(self._workspace, ood, model, list(detectors_by_label.values()))
            return comparison.run_corrected_test(pair[0].label, pair[1].label)

        pair_key = [(detector.label, pool.cache.get_scores_key(detector).hash) for detector in pair]
        return self._get_or_compute_frame(run_test, "paired test", ood, model, pair_key)

    def describe_group_leaders(self, model: str | None, metric: str, name_column: str = "title") -> list[str]:
        """Return one sentence per group on whether its best detector is significantly ahead of the runner-up."""
        model_name = self._workspace.get_model(model).name
        return describe_group_leaders(self._workspace, self.get_metrics(model_name), model_name, metric, name_column)

    def render_paper_layout(
        self,
        table: pd.DataFrame,
        layout: PaperTableLayout,
        table_format: TableFormat,
        model: str | None,
        warning: str,
        footnotes: Sequence[str],
    ) -> str:
        """Format `table` with one row per detector, and footnotes on each group's best detector."""
        if table_format in MACHINE_READABLE_FORMATS:
            return render_paper_table(table, layout, table_format, _join_sentences(warning, *footnotes))
        footnotes = list(footnotes)
        metric = next((name for name in layout.metrics or () if name.endswith(METRIC_NAMES)), "auroc")
        models = self._select_models(model)
        for selected_model in models:
            prefix = f"{selected_model.name}: " if len(models) > 1 else ""
            footnotes += [prefix + sentence for sentence in self.describe_group_leaders(selected_model.name, metric)]
        if _has_intervals(table):
            footnotes.append("In parentheses: the 95% confidence interval, over images and seeds together.")
        return render_paper_table(table, layout, table_format, warning, footnotes)

    def render_long_layout(
        self, table: pd.DataFrame, table_format: TableFormat, model: str | None, warning: str, footnotes: Sequence[str]
    ) -> str:
        """Format `table` with one row per detector and OOD set, and footnotes on its significance tests."""
        if table_format in MACHINE_READABLE_FORMATS:
            warning = _join_sentences(warning, *footnotes)
        footnotes = list(footnotes)
        for selected_model in self._select_models(model):
            skip_reason = get_wilcoxon_skip_reason(selected_model)
            if skip_reason and len(selected_model.spec.seeds) > 1:
                footnotes.append(f"{selected_model.name}: {skip_reason}")
        if _has_intervals(table):
            group_clause = ", and for a group's mean over seeds too" if self._workspace.study.groups else ""
            footnotes.append(
                f"In brackets: the metric's 95% confidence interval, over images{group_clause}. ± is over seeds."
            )
        return render_metrics_table(table, table_format, warning, footnotes)

    def render_column_layout(
        self, table: pd.DataFrame, column: str, table_format: TableFormat, warning: str, footnotes: Sequence[str]
    ) -> str:
        """Format `table`, which has one row per detector, OOD set and value of `column`."""
        if table_format in MACHINE_READABLE_FORMATS:
            return render_table(table, table_format, _join_sentences(warning, *footnotes))
        return render_table_by_column(table, column, table_format, [*footnotes, warning])

    def _select_models(self, model: str | None) -> list[Model]:
        return [self._workspace.get_model(model)] if model else list(self._workspace.models.values())


def _has_intervals(table: pd.DataFrame) -> bool:
    return "auroc_low" in table


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
