"""The paper layout of the metrics table: one row per detector, and percentages in columns for each set and group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import pandas as pd

from oodscope.display.formats import ESCAPE_FUNCTIONS, TableFormat, render_footnotes, render_grid, render_table
from oodscope.evaluation.metrics_table import (
    FULL_SPECTRUM_PREFIX,
    get_metric_title,
    list_metric_names,
    list_ood_sets_and_groups,
    to_higher_is_better,
)
from oodscope.evaluation.reporting.long_table import CELL_MARKUP, build_table_notes, find_best_detectors
from oodscope.experiment import Workspace
from oodscope.runtime.errors import InvalidInputError, format_suggestion

_DEFAULT_METRICS = ("auroc", "fpr95", f"{FULL_SPECTRUM_PREFIX}auroc", "aurc", "accuracy")
_TIE_DECIMAL_PLACES = 4  # The precision of a cell, which shows a percentage with two decimal places.
# For each format, the symbols for "lower is better" and "higher is better".
_ARROWS = {"latex": (r" $\downarrow$", r" $\uparrow$"), "markdown": (" ↓", " ↑"), "text": (" ↓", " ↑")}


@dataclass(frozen=True)
class PaperTableLayout:
    """The columns of a paper table, and the order of its rows. `metrics` is None for the default metrics."""

    metrics: Sequence[str] | None
    sets: Sequence[str]
    models: Sequence[str]
    detectors: Sequence[str]

    @classmethod
    def from_workspace(
        cls, workspace: Workspace, metrics: Sequence[str] | None, sets: Sequence[str] | None
    ) -> PaperTableLayout:
        """Return the layout for `metrics` and `sets` (default: all sets and groups), after validating their names."""
        metric_names = [name.strip().lower() for name in metrics] if metrics else None
        ood_names = list_ood_sets_and_groups(workspace)
        _check_names(metric_names or (), list_metric_names(workspace), "metric")
        _check_names(sets or (), ood_names, "OOD set or group")
        return cls(
            metrics=metric_names,
            sets=list(dict.fromkeys(sets or ood_names)),
            models=list(workspace.models),
            detectors=[detector.label for detector in workspace.study.detectors],
        )

    def get_columns(self, table: pd.DataFrame) -> list[tuple[str | None, str]]:
        """Return each column's OOD set or group (None for an ID-only metric) and its metric."""
        metrics = self.metrics or [name for name in _DEFAULT_METRICS if name in table and table[name].notna().any()]
        id_metrics = [metric for metric in metrics if _is_id_only_metric(metric)]
        ood_metrics = [metric for metric in metrics if not _is_id_only_metric(metric)]
        return [*product(self.sets, ood_metrics), *((None, metric) for metric in id_metrics)]

    def split_by_model(self, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Return each model's rows of `table`, together with the rows of score files that belong to no model."""
        table = table.sort_values("detector", key=lambda labels: labels.map(self.detectors.index), kind="stable")
        is_score_file = ~table["model"].isin(self.models)
        model_names = [name for name in self.models if name in table["model"].array] or table["model"].iloc[:1]
        return {name: table[(table["model"] == name) | is_score_file] for name in model_names}


def _check_names(names: Sequence[str], valid_names: Sequence[str], noun: str) -> None:
    for name in names:
        if name not in valid_names:
            raise InvalidInputError(f'The study has no {noun} "{name}". {format_suggestion(name, valid_names)}')


def _is_id_only_metric(metric: str) -> bool:
    """Return whether `metric` is measured on ID images only, and therefore has one column for all sets."""
    return metric.removeprefix(FULL_SPECTRUM_PREFIX) in ("aurc", "accuracy")


def _format_column(model_rows: pd.DataFrame, ood_name: str | None, metric: str, kind: TableFormat) -> dict[str, str]:
    """Return the cells of the column for `ood_name` and `metric`, by detector label."""
    rows = model_rows.drop_duplicates("detector") if ood_name is None else model_rows[model_rows["ood"] == ood_name]
    is_accuracy = metric.endswith("accuracy")
    if ood_name is None and not is_accuracy:
        # A transductive detector's ID scores depend on the OOD set, so it has no single value.
        rows = rows.assign(**{metric: rows[metric].mask(rows["uses_pool"])})
    best_labels = set() if is_accuracy else find_best_detectors(rows, metric, _TIE_DECIMAL_PLACES)
    markup = replace(CELL_MARKUP[kind], bold="[{}]") if kind == "text" else CELL_MARKUP[kind]
    return {
        row["detector"]: markup.format_cell(row, metric, row["detector"] in best_labels, in_percent=True)
        for row in rows.to_dict("records")
    }


def _format_metric_heading(metric: str, kind: TableFormat) -> str:
    down_arrow, up_arrow = _ARROWS[kind]
    is_higher_better = to_higher_is_better(1, metric) > 0
    return get_metric_title(metric) + (up_arrow if is_higher_better else down_arrow)


def _build_legend(table: pd.DataFrame, metrics: Sequence[str], kind: TableFormat) -> list[str]:
    """Return the footnotes that explain the units, the marking of best values and the abbreviations."""
    seed_clause = ", as the mean ± standard deviation over seeds" if (table["seeds"] > 1).any() else ""
    best_marker = "brackets" if kind == "text" else "bold"
    legend = [f"In percent{seed_clause}. The best of each column is in {best_marker}."]
    if any(metric.startswith(FULL_SPECTRUM_PREFIX) for metric in metrics):
        legend.append("FS: full spectrum, where the shifted sets count as ID.")
    return legend


def render_paper_table(
    table: pd.DataFrame, layout: PaperTableLayout, kind: TableFormat, warning: str = "", notes: Sequence[str] = ()
) -> str:
    """Render a metrics `table` with `layout` in the format `kind`. CSV and JSON keep the table's rows and columns."""
    if kind in ("csv", "json"):
        return render_table(table[table["ood"].isin(layout.sets)], kind, warning)
    escape = ESCAPE_FUNCTIONS[kind]
    columns = layout.get_columns(table)
    rows_by_model = layout.split_by_model(table)
    has_model_column = len(rows_by_model) > 1

    rows: list[list[str]] = []
    block_starts = []
    for model_name, model_rows in rows_by_model.items():
        model_cells = [escape(model_name)] if has_model_column else []
        cells_by_column = [_format_column(model_rows, ood_name, metric, kind) for ood_name, metric in columns]
        for is_transductive, detector_rows in model_rows.drop_duplicates("detector").groupby("uses_pool"):
            block_starts.append(len(rows))
            dagger = CELL_MARKUP[kind].dagger if is_transductive else ""
            for label, title in zip(detector_rows["detector"], detector_rows["title"], strict=True):
                metric_cells = [cells[label] for cells in cells_by_column]
                rows.append([*model_cells, escape(title) + dagger, *metric_cells])

    metrics = [metric for _, metric in columns]
    name_headings = ["Model", "Detector"] if has_model_column else ["Detector"]
    header = [*name_headings, *(_format_metric_heading(metric, kind) for metric in metrics)]
    group_names = set(table["ood"][table["is_group"]])
    ood_headings = [f"{ood_name} (mean)" if ood_name in group_names else ood_name or "" for ood_name, _ in columns]
    top_header = [""] * len(name_headings) + [escape(heading) for heading in ood_headings]
    table_notes = build_table_notes(pd.concat(rows_by_model.values()))
    footnotes = [*_build_legend(table, metrics, kind), *table_notes, *notes, warning]
    return render_grid(header, rows, kind, block_starts[1:], top_header) + render_footnotes(footnotes, kind)
