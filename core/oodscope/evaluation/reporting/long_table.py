"""The long layout of the metrics table, with one row per set and detector, and the cell markup of both layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from oodscope.display.formats import ESCAPE_FUNCTIONS, TableFormat, render_footnotes, render_grid, render_table
from oodscope.evaluation.metrics_table import (
    FULL_SPECTRUM_PREFIX,
    METRIC_TITLES,
    get_metric_title,
    select_comparable_rows,
    to_higher_is_better,
)

_TIE_DECIMAL_PLACES = 12  # Only floating-point noise is ignored when the best values are compared.


@dataclass(frozen=True)
class CellMarkup:
    """One table format's template for bold text, and its symbols."""

    bold: str
    plus_minus: str
    star: str
    dagger: str

    def format_cell(self, row: Mapping[str, Any], metric: str, is_best: bool, in_percent: bool = False) -> str:
        """Format the mean of `metric`, with its standard deviation, confidence interval and star if `row` has them."""

        def format_value(suffix: str = "") -> str:
            value = row[metric + suffix]
            return f"{100 * value:.2f}" if in_percent else f"{value:.3f}"

        if pd.isna(row[metric]):
            return ""
        text = self.bold.format(format_value()) if is_best else format_value()
        if row["seeds"] > 1:
            text += self.plus_minus + format_value("_sd")
        if pd.notna(row.get(f"{metric}_low")):
            text += f" ({format_value('_low')}, {format_value('_high')})"
        if row.get(f"{metric}_star"):
            text += self.star
        return text


CELL_MARKUP = {
    "text": CellMarkup("{}", " ± ", "*", " †"),
    "markdown": CellMarkup("**{}**", " ± ", r"\*", " †"),
    "latex": CellMarkup(r"\textbf{{{}}}", r" $\pm$ ", "$^*$", r"$^\dagger$"),
}


def find_best_detectors(rows: pd.DataFrame, metric: str, decimal_places: int) -> set[str]:
    """Return the labels of the comparable `rows` that tie for the best `metric`, rounded to `decimal_places`."""
    comparable_rows = select_comparable_rows(rows)
    values = to_higher_is_better(comparable_rows[metric].round(decimal_places), metric)
    return set(comparable_rows["detector"][values == values.max()])


def sort_by_metric(table: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Sort each set's rows of a metrics `table` by `metric`, best first, with transductive detectors last."""
    block_indices = table.groupby(["model", "ood"], sort=False).ngroup()
    values = to_higher_is_better(table[metric], metric)
    return table.iloc[np.lexsort((-values, table["uses_pool"], block_indices))]


def build_table_notes(table: pd.DataFrame) -> list[str]:
    """Return the footnotes that explain the symbols and list the tuned parameters of a metrics `table`."""
    notes = []
    if table["uses_pool"].any():
        notes.append("† Transductive, so it is ranked separately. It may do much worse when OOD images are rare.")
    if table.filter(like="_star").any(axis=None):
        notes.append("* Best, by a Wilcoxon test over seeds against each other detector (p < 0.05).")
    tuned_rows = table[table["chosen"] != ""].drop_duplicates(["model", "detector"])
    for row in tuned_rows.to_dict("records"):
        model_clause = f" on {row['model']}" if table["model"].nunique() > 1 else ""
        seed_clause = ", seed by seed," if row["seeds"] > 1 else ""
        notes.append(f"{row['title']}{model_clause} chose{seed_clause} {row['chosen']}.")
    return notes


def render_metrics_table(table: pd.DataFrame, kind: TableFormat, warning: str = "", notes: Sequence[str] = ()) -> str:
    """Render a metrics `table` in the format `kind`, with `notes` and `warning` as footnotes.

    CSV and JSON keep the raw columns. Other formats show mean ± standard deviation, and mark each set's best value.
    """
    if kind in ("csv", "json"):
        return render_table(table, kind, warning)
    escape = ESCAPE_FUNCTIONS[kind]
    markup = CELL_MARKUP[kind]
    metrics = [*METRIC_TITLES, *table.columns.intersection([f"{FULL_SPECTRUM_PREFIX}auroc"])]
    rows: list[list[str]] = []
    block_starts = []
    for (model_name, ood_name), block in table.groupby(["model", "ood"], sort=False):
        block_starts.append(len(rows))
        best_labels = {metric: find_best_detectors(block, metric, _TIE_DECIMAL_PLACES) for metric in metrics}
        for row in block.to_dict("records"):
            label = row["detector"]
            ood_title = f"{ood_name} (mean)" if row["is_group"] else ood_name
            detector_cell = escape(label) + (markup.dagger if row["uses_pool"] else "")
            metric_cells = [markup.format_cell(row, metric, label in best_labels[metric]) for metric in metrics]
            rows.append([escape(model_name), escape(ood_title), detector_cell, *metric_cells])
    header = ["Model", "OOD set", "Detector", *map(get_metric_title, metrics)]
    footnotes = [*build_table_notes(table), *notes, warning]
    return render_grid(header, rows, kind, block_starts[1:]) + render_footnotes(footnotes, kind)
