"""The layout of the metrics table with one row per value of a column."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from oodscope.display.formats import ESCAPE_FUNCTIONS, TableFormat, render_footnotes, render_grid
from oodscope.evaluation.metrics_table import METRIC_TITLES
from oodscope.evaluation.reporting.long_table import CELL_MARKUP
from oodscope.evaluation.slices import DEFAULT_FALSE_ALARM_RATE

_COLUMN_TITLES = METRIC_TITLES | {"miss_rate": "Miss rate", "false_alarm_rate": "False-alarm rate"}


def render_table_by_column(table: pd.DataFrame, column: str, kind: TableFormat, notes: Sequence[str]) -> str:
    """Render the result of `build_table_by_column` as text, Markdown or LaTeX, with `notes` as its last footnotes."""
    escape = ESCAPE_FUNCTIONS[kind]
    rows = []
    for row in table.to_dict("records"):
        key_cells = [escape(row[name]) for name in ("model", "ood", column)]
        detector_cell = escape(row["detector"]) + (CELL_MARKUP[kind].dagger if row["uses_pool"] else "")
        count_cells = [f"{row['id_images']:,}", f"{row['ood_images']:,}"]
        rows.append([*key_cells, detector_cell, *count_cells, *(_format_cell(row, name) for name in _COLUMN_TITLES)])
    header = ["Model", "OOD set", escape(column), "Detector", "ID images", "OOD images", *_COLUMN_TITLES.values()]
    footnotes = [
        "In parentheses: the 95% confidence interval, over images. Misses and false alarms are counted at the "
        f"threshold that flags {DEFAULT_FALSE_ALARM_RATE:.0%} of all ID images."
    ]
    if (table["compared_with"] != "same value").any():
        footnotes.append("A value with no ID images is compared with all ID images, and likewise for OOD images.")
    if table["uses_pool"].any():
        footnotes.append("† Transductive, so its scores are not independent, and its intervals may be too narrow.")
    return render_grid(header, rows, kind) + render_footnotes([*footnotes, *notes], kind)


def _format_cell(row: Mapping[str, Any], metric: str) -> str:
    if pd.isna(row[metric]):
        return ""
    if pd.isna(row.get(f"{metric}_low")):
        return f"{row[metric]:.3f}"
    return f"{row[metric]:.3f} ({row[f'{metric}_low']:.3f}, {row[f'{metric}_high']:.3f})"
