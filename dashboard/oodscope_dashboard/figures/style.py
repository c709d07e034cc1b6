"""The colours, text formatting and layout that all figures share. They suit both light and dark backgrounds."""

import colorsys
import html
import math
import textwrap
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from oodscope import built_in
from oodscope.api import METRIC_TITLES

# A Plotly trace, axis or style in its dictionary form.
Trace = dict[str, Any]

ID_COLOR = "#2b8fd0"
OOD_COLOR = "#e8850c"
NEUTRAL_COLOR = "#8a8a8a"
ROLE_COLORS = {"train": NEUTRAL_COLOR, "id": ID_COLOR, "ood": OOD_COLOR, "audit": "#cc79a7"}
ROLE_TITLES = {"train": "train", "id": "ID", "ood": "OOD", "audit": "audit"}
_FINDING_TITLES = {"strangers": "outliers", "new kind": "novel class"}
# From the colour-blind-safe palettes of Okabe and Ito and of Paul Tol, except colours that vanish on white or black.
PALETTE = ("#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b68d9", "#bbaa22", "#aa4499", "#8a8a8a")
# No built-in detector uses these.
_EXTRA_COLORS = ("#e6194b", "#3d6dff", "#a0693c", "#66b51c", "#00c2b8", "#f032e6")
_GOLDEN_RATIO_CONJUGATE = 0.618034
_GENERATED_LIGHTNESSES = (0.36, 0.7, 0.5)
_GENERATED_SATURATION = 0.7

_DASH_STYLES = ("solid", "dash", "dot", "dashdot", "longdash")
# The most frequently compared detectors get the solid lines.
_SOLID_LINE_DETECTORS = (
    "knn-distance",
    "typicality-mean",
    "ssd-plus",
    "typicality",
    "rmd",
    "mahalanobis",
    "fused",
    "msp",
)
# These follow, in an order that gives each nearest-neighbour detector its own colour.
_DASHED_LINE_DETECTORS = (
    "fused-pool",
    "vim",
    "knn-distpred",
    "mahalanobis-plus",
    "knn-combined",
    "nnguide",
    "knn-plus",
    "knn-prediction",
)

CHARACTER_WIDTH_PIXELS = 7
LINE_HEIGHT_PIXELS = 17
_MAX_LABEL_LENGTH = 32
_DEFAULT_LINE_LENGTH = 40
_TYPICAL_FIGURE_WIDTH_PIXELS = 560
_LEGEND_SYMBOL_WIDTH_PIXELS = 45
_RESERVED_LEGEND_LINE_COUNT = 2
_AXIS_DEFAULTS = {
    "gridcolor": "rgba(136,136,136,0.2)",
    "zeroline": False,
    "automargin": True,
    "ticklabelstandoff": 3,
}


def escape_text(text: object) -> str:
    """Escape `text`, since Plotly interprets HTML tags in every string that it displays."""
    return html.escape(str(text), quote=False)


def wrap_text(text: object, line_length: int = _DEFAULT_LINE_LENGTH) -> str:
    """Escape `text`, and break it into lines of at most `line_length` characters."""
    lines = textwrap.wrap(str(text), line_length)
    return "<br>".join(escape_text(line) for line in lines)


def abbreviate_labels(labels: Iterable[str], max_length: int = _MAX_LABEL_LENGTH) -> dict[str, str]:
    """Return a distinct abbreviation for each of `labels`. Display the full text on hover.

    A label above `max_length` loses its middle. Labels that would then be equal also keep the parts where they differ.
    """
    end_length = max_length // 2
    abbreviations = {}
    labels_by_abbreviation = defaultdict(list)
    for label in dict.fromkeys(labels):
        abbreviation = label if len(label) <= max_length else f"{label[:end_length]}…{label[1 - end_length :]}"
        abbreviations[label] = abbreviation
        labels_by_abbreviation[abbreviation].append(label)
    for similar_labels in labels_by_abbreviation.values():
        if len(similar_labels) > 1:
            abbreviations |= {label: _keep_differences(label, similar_labels, max_length) for label in similar_labels}
    return abbreviations


def _keep_differences(label: str, similar_labels: Sequence[str], max_length: int) -> str:
    """Abbreviate `label` to its ends, and the characters around its first difference from each of `similar_labels`."""
    margin = max_length // 4 - 1
    kept_indices = {*range(margin), *range(len(label) - margin, len(label))}
    for other_label in similar_labels:
        differing_indices = (
            index for index, character in enumerate(label) if other_label[index : index + 1] != character
        )
        first_difference = next(differing_indices, len(label))
        kept_indices.update(range(first_difference - margin, first_difference + margin + 1))
    runs = groupby(range(len(label)), kept_indices.__contains__)
    return "".join("".join(label[index] for index in indices) if is_kept else "…" for is_kept, indices in runs)


def format_metric_axis_title(metric: str, separator: str = " ") -> str:
    """Return the display name of `metric`, then `separator`, then which direction is better."""
    direction = "lower" if metric.startswith("fpr") else "higher"
    return f"{METRIC_TITLES[metric]}{separator}({direction} is better)"


def format_finding(finding: str) -> str:
    """Return the display name of a `Diagnosis.finding` value."""
    return _FINDING_TITLES.get(finding, finding)


def format_detector_labels(frame: pd.DataFrame) -> list[str]:
    """Return each row's optional `title`, or else its `detector`, with a dagger if its optional `uses_pool` is true."""
    names = frame["detector"]
    has_distinct_titles = "title" in frame and frame["title"].nunique() == names.nunique()
    if has_distinct_titles:
        names = frame["title"]
    transductive_flags = frame.get("uses_pool", [False] * len(frame))
    return [
        f"{name} †" if is_transductive else name
        for name, is_transductive in zip(names, transductive_flags, strict=True)
    ]


def get_series_color(index: int) -> str:
    """Return a distinct colour for each `index`. After the fixed colours, the hue advances by the golden ratio."""
    fixed_colors = PALETTE + _EXTRA_COLORS
    if index < len(fixed_colors):
        return fixed_colors[index]
    hue = index * _GOLDEN_RATIO_CONJUGATE % 1
    lightness = _GENERATED_LIGHTNESSES[index % len(_GENERATED_LIGHTNESSES)]
    channels = colorsys.hls_to_rgb(hue, lightness, _GENERATED_SATURATION)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def get_series_line_style(index: int) -> Trace:
    """Return a distinct combination of colour and dash pattern for each `index`."""
    dash_index, color_index = divmod(index, len(PALETTE))
    return _build_line_style(PALETTE[color_index], dash_index)


def assign_detector_line_styles(labels: Iterable[str]) -> dict[str, Trace]:
    """Return a distinct line style for each detector in `labels`.

    A detector has the same colour in every figure. A built-in detector also has the same dash pattern.
    """
    builtin_names = list(dict.fromkeys([*_SOLID_LINE_DETECTORS, *_DASHED_LINE_DETECTORS, *built_in()]))
    color_use_counts = Counter[str]()
    styles = {}
    for label in sorted(set(labels)):
        if label in builtin_names:
            styles[label] = get_series_line_style(builtin_names.index(label))
        else:
            color = _EXTRA_COLORS[zlib.crc32(label.encode()) % len(_EXTRA_COLORS)]
            styles[label] = _build_line_style(color, color_use_counts[color])
            color_use_counts[color] += 1
    return styles


def group_by_detector(frame: pd.DataFrame) -> list[tuple[pd.DataFrame, str, Trace]]:
    """Return the rows, the legend name and the line style of each detector in `frame`."""
    styles = assign_detector_line_styles(frame["detector"])
    groups = []
    for label, rows in frame.groupby("detector", sort=False):
        [legend_name] = format_detector_labels(rows[:1])
        groups.append((rows, legend_name, styles[label]))
    return groups


def build_line_trace(x: Any, y: Any, name: str, style: Trace, **overrides: Any) -> Trace:
    """Build a line through the points `x`, `y`. `overrides` adds or replaces Plotly trace attributes."""
    return {
        "type": "scatter",
        "mode": "lines",
        "x": list(x),
        "y": list(y),
        "name": wrap_text(name),
        "line": style,
        **overrides,
    }


def build_band_trace(x: Sequence[float] | pd.Series, low: Any, high: Any, color: str, name: str = "") -> Trace:
    """Build a translucent band between the y values `low` and `high`. It is in the legend only if it has a `name`."""
    polygon_x = [*x, *list(x)[::-1]]
    polygon_y = [*high, *list(low)[::-1]]
    return build_line_trace(polygon_x, polygon_y, name, {"width": 0}) | {
        "fill": "toself",
        "fillcolor": color,
        "opacity": 0.2,
        "hoverinfo": "skip",
        "showlegend": bool(name),
    }


def build_category_axis(labels: Iterable[str]) -> Trace:
    """Build an axis with a truncated tick for each of `labels`. Traces refer to a tick by its escaped, full label."""
    tick_texts = {escape_text(label): escape_text(text) for label, text in abbreviate_labels(labels).items()}
    return {
        "type": "category",
        "categoryarray": list(tick_texts),
        "tickvals": list(tick_texts),
        "ticktext": list(tick_texts.values()),
    }


def build_row_axis(labels: Iterable[str]) -> Trace:
    """Build a vertical category axis, with the first of `labels` at the top."""
    axis = build_category_axis(labels)
    return axis | {"range": [len(axis["tickvals"]) - 0.5, -0.5]}


def build_row_trace_fields(labels: Iterable[str], hover_template: str) -> Trace:
    """Build the attributes that put a trace on `build_row_axis(labels)`. The full label precedes `hover_template`."""
    escaped_labels = [escape_text(label) for label in labels]
    return {"y": escaped_labels, "hovertext": escaped_labels, "hovertemplate": "%{hovertext}: " + hover_template}


def build_figure(
    traces: Sequence[Trace], x_axis: str | Trace, y_axis: str | Trace, height: int = 400, **layout: Any
) -> Figure:
    """Build a figure with the shared layout, whose attributes `layout` can override.

    `x_axis` and `y_axis` are each a title or a dictionary of axis settings. A long default legend adds to `height`.
    """
    if "legend" not in layout:
        height += _estimate_extra_legend_height(traces)
    default_layout = {
        "template": {},
        "height": height,
        "xaxis": _build_axis(x_axis),
        "yaxis": _build_axis(y_axis),
        "margin": {"l": 10, "r": 10, "t": 28, "b": 10},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0, "maxheight": 0.7, "tracegroupgap": 0},
        "hoverlabel": {"namelength": -1},
    }
    return Figure(list(traces), default_layout | layout)


def _build_line_style(color: str, dash_index: int) -> Trace:
    dash = _DASH_STYLES[dash_index] if dash_index < len(_DASH_STYLES) else f"{4 * dash_index}px,3px"
    return {"color": color, "dash": dash, "width": 2.5}


def _build_axis(title_or_settings: str | Trace) -> Trace:
    settings = {"title": title_or_settings} if isinstance(title_or_settings, str) else title_or_settings
    title = {"text": settings.get("title", ""), "standoff": 8}
    return _AXIS_DEFAULTS | settings | {"title": title}


def _estimate_extra_legend_height(traces: Sequence[Trace]) -> int:
    """Return the pixels that a horizontal legend needs beyond its reserved lines. Its widest name sets every column."""
    names = [trace["name"] for trace in traces if trace.get("name") and trace.get("showlegend", True)]
    if not names:
        return 0
    max_line_length = max(len(line) for line in "<br>".join(names).split("<br>"))
    max_lines_per_name = 1 + max(name.count("<br>") for name in names)
    column_width = CHARACTER_WIDTH_PIXELS * max_line_length + _LEGEND_SYMBOL_WIDTH_PIXELS
    column_count = max(1, _TYPICAL_FIGURE_WIDTH_PIXELS // column_width)
    line_count = math.ceil(len(names) / column_count) * max_lines_per_name
    return LINE_HEIGHT_PIXELS * max(0, line_count - _RESERVED_LEGEND_LINE_COUNT)
