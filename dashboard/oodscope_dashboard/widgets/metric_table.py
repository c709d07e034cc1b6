"""The Overview's table of one metric, with a row for each detector and a column for each OOD set."""

import html

import pandas as pd
import streamlit as st

from oodscope.api import to_higher_is_better
from oodscope_dashboard.figures.style import format_detector_labels

_MAX_SHADE_OPACITY = 0.45


def rank_by_mean(metrics: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return each detector's `mean` of `metric` over the OOD sets, best first, with the transductive detectors last."""
    set_rows = metrics[~metrics["is_group"]]
    means = set_rows.groupby(["detector", "title", "uses_pool"], as_index=False, sort=False).agg(mean=(metric, "mean"))
    means["quality"] = to_higher_is_better(means["mean"], metric)
    return means.sort_values(["uses_pool", "quality"], ascending=[True, False], kind="stable")


def render_metric_table(metrics: pd.DataFrame, metric: str, detectors: pd.DataFrame) -> None:
    """Display `metric` from one model's `metrics` table, for `detectors`, which are rows from `rank_by_mean`.

    A cell is shaded by its rank among all detectors in `metrics`. The table scrolls sideways if it is too wide.
    """
    headings = []
    columns = []
    if metrics.loc[~metrics["is_group"], "ood"].nunique() > 1:
        means = rank_by_mean(metrics, metric).set_index("detector")["mean"]
        headings.append('<th scope="col" class="mean">Mean</th>')
        columns.append(_build_cells(means, pd.Series(False, means.index), metric))
    for set_name, rows in metrics.set_index("detector").groupby("ood", sort=False):
        name_html = html.escape(str(set_name))
        is_group = rows["is_group"].any()
        headings.append(
            f'<th scope="col" class="mean">{name_html}, mean</th>' if is_group else f'<th scope="col">{name_html}</th>'
        )
        columns.append(_build_cells(rows[metric], rows[f"{metric}_star"], metric))

    row_elements = []
    names = format_detector_labels(detectors)
    for label, name, is_transductive in zip(detectors["detector"], names, detectors["uses_pool"], strict=True):
        cells = "".join(column[label] for column in columns)
        row_class = "transductive" if is_transductive else "inductive"
        row_elements.append(f'<tr class="{row_class}"><th scope="row">{html.escape(name)}</th>{cells}</tr>')
    st.html(
        '<div class="metric-table" tabindex="0"><table>'
        f'<thead><tr><th scope="col">Detector</th>{"".join(headings)}</tr></thead>'
        f"<tbody>{''.join(row_elements)}</tbody></table></div>"
    )


def _build_cells(values: pd.Series, stars: pd.Series, metric: str) -> dict[str, str]:
    """Return a `td` element for each detector in the index of `values`."""
    opacities = _MAX_SHADE_OPACITY * to_higher_is_better(values, metric).rank(pct=True)
    cells = {}
    for label, value, opacity, has_star in zip(values.index, values, opacities, stars, strict=True):
        star = "*" if has_star else ""
        cells[label] = f'<td style="--shade: {opacity:.2f}">{value:.3f}{star}</td>'
    return cells
