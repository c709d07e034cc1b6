"""Figures that rank detectors, models and classes by a metric."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from oodscope.api import METRIC_TITLES, format_count, to_higher_is_better
from oodscope_dashboard.figures.style import (
    CHARACTER_WIDTH_PIXELS,
    ID_COLOR,
    LINE_HEIGHT_PIXELS,
    NEUTRAL_COLOR,
    OOD_COLOR,
    Trace,
    abbreviate_labels,
    assign_detector_line_styles,
    build_category_axis,
    build_figure,
    build_row_axis,
    build_row_trace_fields,
    escape_text,
    format_detector_labels,
    format_metric_axis_title,
    get_series_color,
    wrap_text,
)

_ROW_HEIGHT_PIXELS = 16
_SPACIOUS_ROW_HEIGHT_PIXELS = 34
_MAX_SPACIOUS_ROW_COUNT = 8
_MIN_CELL_WIDTH_PIXELS = 50
_GRID_MARGIN_PIXELS = 30
_MIN_HEADING_LINE_LENGTH = 6
_MARKER_SYMBOL_COUNT = 6


@dataclass(frozen=True)
class _ColumnHeading:
    """The two header levels of a `metric_grid` column: set and metric, or group and set."""

    upper: str
    lower: str
    is_group_mean: bool


def metric_grid(
    table: pd.DataFrame,
    by: str = "auroc",
    metrics: Sequence[str] = ("auroc", "aupr", "fpr95"),
    width: int = 700,
    sets: Collection[str] | None = None,
) -> Figure:
    """Plot one model's metrics as a table, with one row per detector and each cell shaded by its rank in the column.

    Args:
        table: One model's frame from `Results.table`. Uses the columns `detector`, `uses_pool`, `ood`, `group` and
            `is_group`, and `<metric>` and `<metric>_star` for each metric.
        by: The metric whose mean over all OOD sets orders the rows. Transductive detectors come last.
        metrics: The metrics to display for each set. Only `by` is displayed if they do not fit in `width`, or if the
            sets are in groups.
        width: The available width in pixels.
        sets: The OOD sets to display. The row order is still computed from all sets. Default: all sets.

    Returns:
        An annotated heatmap. The sets of a group are adjacent.
    """
    table = table.assign(row=format_detector_labels(table))
    has_groups = table["is_group"].any()
    means = table[~table["is_group"]].groupby("row")[[by, "uses_pool"]].mean()
    mean_quality = to_higher_is_better(means[by].to_numpy(), by)
    row_order = np.lexsort((-mean_quality, means["uses_pool"]))
    labels = means.index[row_order].tolist()

    if sets is not None:
        table = table[table["ood"].isin(sets)]
    available_width = width - _GRID_MARGIN_PIXELS - _estimate_label_width(labels)
    required_width = _MIN_CELL_WIDTH_PIXELS * len(metrics) * table["ood"].nunique()
    if has_groups or available_width < required_width:
        metrics = [by]

    headings = []
    rank_columns = []
    text_columns = []
    for set_name, set_rows in table.groupby("ood", sort=False):
        ordered_rows = set_rows.set_index("row").loc[labels]
        for metric in metrics:
            upper = set_rows["group"].iloc[0] if has_groups else set_name
            lower = set_name if has_groups else METRIC_TITLES[metric]
            headings.append(_ColumnHeading(upper, lower, set_rows["is_group"].any()))
            quality = to_higher_is_better(ordered_rows[metric].to_numpy(), metric)
            rank_columns.append(pd.Series(quality).rank(pct=True).tolist())
            cells = zip(ordered_rows[metric], ordered_rows[f"{metric}_star"], strict=True)
            text_columns.append([f"{value:.3f}{'*' * has_star}" for value, has_star in cells])

    heading_levels = _format_heading_levels(headings, available_width)
    trace = {
        "type": "heatmap",
        "x": heading_levels,
        "y": [escape_text(label) for label in labels],
        "hovertext": [[escape_text(label)] * len(headings) for label in labels],
        "hovertemplate": "%{hovertext}: %{text}<extra></extra>",
        "z": list(zip(*rank_columns, strict=True)),
        "text": list(zip(*text_columns, strict=True)),
        "texttemplate": "%{text}",
        "textfont": {"size": 12, "color": "#111"},
        "colorscale": [[0, "#f4f6f6"], [1, "#5cc4a4"]],
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "xgap": 2,
        "ygap": 1,
    }
    heading_line_count = sum(_count_max_lines(level) for level in heading_levels)
    return build_figure(
        [trace],
        x_axis={"side": "top", "showgrid": False, "tickfont": {"size": 12}, "dividercolor": NEUTRAL_COLOR},
        y_axis=build_row_axis(labels) | {"showgrid": False},
        height=36 + LINE_HEIGHT_PIXELS * heading_line_count + _ROW_HEIGHT_PIXELS * len(labels),
        shapes=_build_transductive_separator(means["uses_pool"] > 0),
    )


def intervals(ranking: pd.DataFrame, metric: str = "auroc", rare: pd.DataFrame | None = None) -> Figure:
    """Plot each detector's metric with its 95% confidence interval.

    Args:
        ranking: A frame from `analysis.intervals` or `Results.intervals`. Uses the columns `detector`, `uses_pool`,
            `value`, `low`, `high` and `tied_with_best`.
        metric: The metric that `ranking` was computed for.
        rare: A frame from `analysis.rarity` at a single OOD prevalence, whose values are printed in parentheses. Uses
            the columns `detector`, `share` and `<metric>`. Default: no such values.

    Returns:
        A dot plot. A diamond marks each detector that is not significantly worse than the best.
    """
    labels = format_detector_labels(ranking)
    line_styles = assign_detector_line_styles(ranking["detector"])
    rare_rows = [] if rare is None else rare.to_dict("records")
    is_spacious = len(labels) <= _MAX_SPACIOUS_ROW_COUNT
    row_height = _SPACIOUS_ROW_HEIGHT_PIXELS if is_spacious else _ROW_HEIGHT_PIXELS
    separator = "<br>" if is_spacious else " "
    suffixes = {row["detector"]: f"{separator}({row[metric]:.3f} at {row['share']:.0%})" for row in rare_rows}
    value_texts = [
        f"{value:.3f}{suffixes.get(detector, '')}"
        for detector, value in zip(ranking["detector"], ranking["value"], strict=True)
    ]
    marker = {
        "color": [line_styles[detector]["color"] for detector in ranking["detector"]],
        "symbol": ["diamond" if is_tied else "circle-open" for is_tied in ranking["tied_with_best"]],
        "size": [11 if is_tied else 8 for is_tied in ranking["tied_with_best"]],
    }
    point_trace = {
        "type": "scatter",
        "mode": "markers",
        "x": list(ranking["value"]),
        **build_row_trace_fields(labels, "%{x:.3f}"),
        "marker": marker,
        "name": "",
        "error_x": _build_error_bars(ranking["value"], ranking["low"], ranking["high"]),
    }
    value_axis = build_row_axis(labels) | {
        "overlaying": "y",
        "side": "right",
        "ticktext": value_texts,
        "showgrid": False,
        "automargin": True,
    }
    # Plotly draws an axis only if a trace uses it.
    placeholder_trace = {"type": "scatter", "x": [None], "y": [escape_text(labels[0])], "yaxis": "y2"}
    return build_figure(
        [point_trace, placeholder_trace],
        x_axis=format_metric_axis_title(metric, "<br>"),
        y_axis=build_row_axis(labels),
        height=85 + row_height * len(labels),
        yaxis2=value_axis,
        shapes=_build_transductive_separator(ranking["uses_pool"]),
        showlegend=False,
        margin={"l": 10, "r": 10, "t": 18, "b": 10},
    )


def model_comparison(table: pd.DataFrame, metric: str = "auroc") -> Figure:
    """Plot each detector's metric on each model, as the mean over seeds ± one standard deviation.

    Args:
        table: The rows of `Results.table` for one OOD set. Uses the columns `model`, `detector`, `uses_pool`,
            `<metric>`, `<metric>_sd` and `<metric>_star`.
        metric: The metric to plot.

    Returns:
        A dot plot with one series per model. The detectors are ordered by their best value on any model.
    """
    table = table.assign(
        row=format_detector_labels(table), quality=to_higher_is_better(table[metric].to_numpy(), metric)
    )
    best_quality = table.groupby("row")["quality"].max()
    labels = best_quality.sort_values(ascending=False).index
    traces = []
    for index, (model_name, rows) in enumerate(table.groupby("model", sort=False)):
        color = get_series_color(index)
        means = rows[metric]
        standard_deviations = rows[f"{metric}_sd"].fillna(0)
        error_bars = _build_error_bars(means, means - standard_deviations, means + standard_deviations)
        trace = {
            "type": "scatter",
            "mode": "markers+text",
            "x": list(means),
            **build_row_trace_fields(rows["row"], "%{x:.3f}"),
            "name": wrap_text(model_name),
            "text": [" *" * has_star for has_star in rows[f"{metric}_star"]],
            "textposition": "middle right",
            "marker": {"color": color, "size": 9, "symbol": index % _MARKER_SYMBOL_COUNT},
            "error_x": error_bars | {"color": color},
        }
        traces.append(trace)
    return build_figure(
        traces,
        x_axis=format_metric_axis_title(metric, "<br>"),
        y_axis=build_row_axis(labels),
        height=105 + _ROW_HEIGHT_PIXELS * len(labels),
        showlegend=True,
    )


def class_ranking(classes: pd.DataFrame, metric: str = "auroc", most: int = 20) -> Figure:
    """Plot the classes on which a detector performs worst.

    Args:
        classes: Either the ID rows or the OOD rows of `analysis.class_metrics`. Uses the columns `label`, `side`,
            `images` and `<metric>`.
        metric: The metric to rank by.
        most: The maximum number of classes to plot.

    Returns:
        A horizontal bar chart, with the worst class at the top.
    """
    quality = to_higher_is_better(classes[metric].to_numpy(), metric)
    worst_classes = classes.iloc[np.argsort(quality, kind="stable")[:most]]
    labels = [label or "(no label)" for label in worst_classes["label"]]
    bar_trace = {
        "type": "bar",
        "orientation": "h",
        "x": list(worst_classes[metric]),
        **build_row_trace_fields(labels, "%{x:.3f}"),
        "text": [format_count(image_count, "image") for image_count in worst_classes["images"]],
        "texttemplate": "%{x:.3f} · %{text}",
        "constraintext": "none",
        "textangle": 0,
        "insidetextfont": {"color": "#111"},
        "name": "",
        "marker": {"color": ID_COLOR if worst_classes["side"].iloc[0] == "id" else OOD_COLOR},
    }
    return build_figure(
        [bar_trace],
        x_axis={"title": format_metric_axis_title(metric), "range": [0, 1]},
        y_axis=build_row_axis(labels),
        height=90 + 22 * len(labels),
    )


def correlations(matrix: pd.DataFrame, use_pool: Collection[str] = ()) -> Figure:
    """Plot the Spearman rank correlation between the scores of every pair of detectors.

    Args:
        matrix: A square frame from `analysis.rank_correlations`. Its index and its columns are detector labels.
        use_pool: The labels of the transductive detectors, which are marked with a dagger. Default: none.

    Returns:
        A heatmap of the matrix.
    """
    detectors = pd.DataFrame({"detector": matrix.columns, "uses_pool": matrix.columns.isin(use_pool)})
    labels = format_detector_labels(detectors)
    escaped_labels = [escape_text(label) for label in labels]
    hover_texts = []
    for row_label in escaped_labels:
        hover_texts.append([f"{row_label} and {column_label}" for column_label in escaped_labels])
    trace = {
        "type": "heatmap",
        "x": escaped_labels,
        "y": escaped_labels,
        "z": matrix.to_numpy().tolist(),
        "colorscale": "Viridis",
        "zmax": 1,
        "zmin": min(0, float(matrix.min(axis=None))),
        "colorbar": {"title": {"text": "Spearman's ρ"}, "thickness": 12},
        "hovertext": hover_texts,
        "hovertemplate": "%{hovertext}: %{z:.2f}<extra></extra>",
    }
    # The x axis labels are rotated, so their width adds to the height.
    height = 60 + _estimate_label_width(labels) + _ROW_HEIGHT_PIXELS * len(labels)
    return build_figure([trace], build_category_axis(labels), build_row_axis(labels), height)


def _estimate_label_width(labels: Sequence[str]) -> int:
    """Return the width in pixels of the longest of `labels`, after truncation."""
    return CHARACTER_WIDTH_PIXELS * max(map(len, abbreviate_labels(labels).values()))


def _count_max_lines(wrapped_texts: Sequence[str]) -> int:
    return 1 + max(text.count("<br>") for text in wrapped_texts)


def _format_heading_levels(headings: Sequence[_ColumnHeading], available_width: int) -> list[list[str]]:
    """Return the upper and the lower texts of `headings`, wrapped to fit `available_width` pixels in total."""
    column_width = available_width // len(headings)
    line_length = max(_MIN_HEADING_LINE_LENGTH, column_width // CHARACTER_WIDTH_PIXELS)
    column_spans = Counter(heading.upper for heading in headings)
    upper_texts = []
    lower_texts = []
    for heading in headings:
        upper_texts.append(wrap_text(heading.upper, line_length * column_spans[heading.upper]) or " ")
        # Plotly orders the lower texts by first occurrence, so the means of two groups must have different texts.
        lower_text = wrap_text(heading.lower, line_length)
        lower_texts.append(f"<b>{lower_text}</b>" if heading.is_group_mean else lower_text)
    return [upper_texts, lower_texts]


def _build_transductive_separator(is_transductive: pd.Series) -> list[Trace]:
    """Return the shape of a line above the transductive detectors, or no shape unless there are both kinds."""
    if is_transductive.all() or not is_transductive.any():
        return []
    y = int((~is_transductive).sum()) - 0.5
    style = {"color": NEUTRAL_COLOR, "width": 2}
    return [{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": style}]


def _build_error_bars(values: pd.Series, lower_bounds: pd.Series, upper_bounds: pd.Series) -> Trace:
    return {
        "array": list(upper_bounds - values),
        "arrayminus": list(values - lower_bounds),
        "width": 0,
        "thickness": 2,
        "color": NEUTRAL_COLOR,
    }
