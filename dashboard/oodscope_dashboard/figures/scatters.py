"""Scatter plots with one point per image. A frame's index holds the images' indices in the pool."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from oodscope.api import Array
from oodscope_dashboard.figures.style import (
    ID_COLOR,
    NEUTRAL_COLOR,
    OOD_COLOR,
    PALETTE,
    ROLE_COLORS,
    Trace,
    build_figure,
    get_series_color,
    wrap_text,
)

# Takes the rows to plot, the legend name, and marker settings as keyword arguments.
type _TraceBuilder = Callable[..., Trace]

# From low to high values. Every colour is visible on both white and black, and the highest is the most salient.
SEQUENTIAL_COLORS = ("#8fc1e3", "#6f94dd", "#9068d0", "#c93f98", "#e03400")

_MAX_TRACE_COUNT = 120  # Each trace slows rendering, so further classes share traces.
_MAX_CATEGORY_COUNT = 20
_VERTICAL_LEGEND = {"orientation": "v", "yanchor": "top", "font": {"size": 11}}
_LEGEND_LINE_LENGTH = 32
_AXIS_TITLE_LINE_LENGTH = 52
_CLASS_SYMBOLS = ("circle", "diamond", "square")
_ID_SET_CATEGORY = "ID set"
_REVIEWED_MARKER = {"size": 9, "symbol": "diamond", "opacity": 1}
# The legend name and the marker settings for each verdict.
_VERDICT_STYLES: dict[str, tuple[str, dict[str, object]]] = {
    _ID_SET_CATEGORY: ("ID set", {"color": NEUTRAL_COLOR, "opacity": 0.35}),
    "": ("not reviewed", {"color": ROLE_COLORS["audit"]}),
    "ID": ("reviewed as ID", {"color": ID_COLOR, **_REVIEWED_MARKER}),
    "OOD": ("reviewed as OOD", {"color": OOD_COLOR, **_REVIEWED_MARKER}),
    "unsure": ("unsure", {"color": PALETTE[0], **_REVIEWED_MARKER}),
}


def image_map(
    images: pd.DataFrame,
    coordinates: Array,
    color: str | Array | pd.Categorical = "set",
    star: Array | None = None,
    height: int = 470,
) -> Figure:
    """Plot the UMAP projection of a pool, with one point per image.

    Args:
        images: Rows of `Pool.images`. Uses the columns `set`, `label` and `row`, and `verdict` if `color` is "verdict".
        coordinates: The matching rows of `Pool.coordinates`, shape (n_images, 2).
        color: "set", "class", "verdict", each image's category, or each image's score percentile from 0 to 100,
            shape (n_images,).
        star: The coordinates of an additional image to mark with a star, shape (2,). Default: no star.
        height: The figure's height in pixels.

    Returns:
        A WebGL scatter plot without axes.
    """
    hidden_axis = {"visible": False}
    figure = _plot_images(images, coordinates, color, hidden_axis, hidden_axis, height)
    if star is not None:
        marker = {"symbol": "star", "size": 22, "color": "#f0e442", "line": {"color": "black", "width": 1.5}}
        figure.add_scattergl(
            x=[star[0]], y=[star[1]], mode="markers", marker=marker, name="your image", hoverinfo="skip"
        )
    return figure


def disagreement(frame: pd.DataFrame, first: str, second: str) -> Figure:
    """Plot each image's score percentile under one detector against that under another.

    Args:
        frame: A frame from `analysis.disagreement`. Uses the columns `first`, `second`, `set`, `label` and `row`.
        first: The label of the detector on the x axis.
        second: The label of the detector on the y axis.

    Returns:
        A WebGL scatter plot, coloured by set. The detectors disagree on images that are far from the diagonal.
    """

    def build_axis(detector_label: str) -> Trace:
        title = wrap_text(f"ID images that {detector_label} scores lower (%)", _AXIS_TITLE_LINE_LENGTH)
        return {"title": title, "range": [-2, 102]}

    points = frame[["first", "second"]].to_numpy()
    return _plot_images(frame, points, "set", build_axis(first), build_axis(second), height=460)


def interpolate_sequential_colors(color_count: int) -> list[str]:
    """Return `color_count` evenly spaced colours from the first to the last of `SEQUENTIAL_COLORS`."""
    channels = np.array([list(bytes.fromhex(color.removeprefix("#"))) for color in SEQUENTIAL_COLORS])
    positions = np.linspace(0, len(channels) - 1, color_count)
    interpolated = np.column_stack([np.interp(positions, range(len(channels)), values) for values in channels.T])
    return ["#" + color.tobytes().hex() for color in interpolated.round().astype(np.uint8)]


def list_category_colors(color_count: int) -> list[str]:
    """Return `color_count` distinct colours. Grey is omitted, since it stands for missing and other values."""
    series_colors = [get_series_color(index) for index in range(color_count + 1)]
    return [color for color in series_colors if color != NEUTRAL_COLOR][:color_count]


def _plot_images(
    images: pd.DataFrame, points: Array, color: str | Array | pd.Categorical, x_axis: Trace, y_axis: Trace, height: int
) -> Figure:
    """Plot `images` at `points`. A point's `customdata` is its pool index and its row."""
    custom_data = np.column_stack([images.index, images["row"]]).astype(np.int32)
    marker_size = _get_marker_size(len(images))

    def build_trace(rows: Array | slice, name: str, **marker: object) -> Trace:
        return {
            "type": "scattergl",
            "mode": "markers",
            "x": points[rows, 0],
            "y": points[rows, 1],
            "customdata": custom_data[rows],
            "name": wrap_text(name, _LEGEND_LINE_LENGTH),
            "hovertemplate": "row %{customdata[1]}",
            "marker": {"size": marker_size, "opacity": 0.75, **marker},
        }

    legend = {
        "orientation": "h",
        "y": 1,
        "yanchor": "bottom",
        "itemclick": False,
        "itemdoubleclick": False,
        "itemsizing": "constant",
    }
    if isinstance(color, pd.Categorical):
        traces = _build_category_traces(color, build_trace)
        legend |= _VERTICAL_LEGEND
    elif not isinstance(color, str):
        traces = [_build_percentile_trace(color, build_trace)]
    elif color == "set":
        traces = _build_set_traces(images, build_trace)
    elif color == "verdict":
        traces = _build_verdict_traces(images, build_trace)
    else:
        traces = _build_class_traces(images, build_trace)
        legend |= _VERTICAL_LEGEND
    has_legend = isinstance(color, str | pd.Categorical)
    return build_figure(traces, x_axis, y_axis, height, legend=legend, showlegend=has_legend, hovermode="closest")


def _get_marker_size(image_count: int) -> float:
    if image_count < 500:
        return 7
    return 5 if image_count < 5000 else 3.5


def _build_percentile_trace(percentiles: Array, build_trace: _TraceBuilder) -> Trace:
    colorbar = {"title": {"text": "ID images<br>that score<br>lower (%)"}, "thickness": 12}
    colors = percentiles.astype(np.float32)
    return build_trace(slice(None), "", color=colors, colorscale=SEQUENTIAL_COLORS, cmin=0, cmax=100, colorbar=colorbar)


def _build_set_traces(images: pd.DataFrame, build_trace: _TraceBuilder) -> list[Trace]:
    is_id = (images["set"] == "id").to_numpy()
    traces = []
    if is_id.any():
        traces.append(build_trace(is_id, "ID", color=ID_COLOR))
    if not is_id.all():
        target_set_name = images["set"][~is_id].iloc[0]
        traces.append(build_trace(~is_id, target_set_name, color=OOD_COLOR))
    return traces


def _build_category_traces(categories: pd.Categorical, build_trace: _TraceBuilder) -> list[Trace]:
    """Return one trace for each of the largest `categories`, and grey traces for the others and for missing values."""
    counts = categories.remove_unused_categories().value_counts()
    largest_counts = counts.nlargest(_MAX_CATEGORY_COUNT)
    names = [name for name in counts.index if name in largest_counts]
    colors = interpolate_sequential_colors(len(names)) if categories.ordered else list_category_colors(len(names))
    traces = [build_trace(categories == name, name, color=color) for name, color in zip(names, colors, strict=True)]
    is_missing = categories.isna()
    if len(counts) > len(names):
        is_other = ~categories.isin(names) & ~is_missing
        traces.append(build_trace(is_other, f"{len(counts) - len(names):,} others", color=NEUTRAL_COLOR))
    if is_missing.any():
        traces.append(build_trace(is_missing, "(missing)", color=NEUTRAL_COLOR, symbol="x", opacity=0.4))
    return traces


def _build_verdict_traces(images: pd.DataFrame, build_trace: _TraceBuilder) -> list[Trace]:
    verdicts = images["verdict"].str.partition(":")[0]  # A class name may follow the colon.
    categories = verdicts.where(images["set"] != "id", _ID_SET_CATEGORY).to_numpy()
    traces = []
    for category, (name, marker) in _VERDICT_STYLES.items():
        is_member = categories == category
        if is_member.any():
            traces.append(build_trace(is_member, name, **marker))
    return traces


def _build_class_traces(images: pd.DataFrame, build_trace: _TraceBuilder) -> list[Trace]:
    """Return one trace per class, with the ID classes first. Beyond `_MAX_TRACE_COUNT`, classes share traces."""
    rows_by_class = images.groupby([images["set"] != "id", "set", "label"]).indices
    class_keys = list(rows_by_class)
    traces = []
    for index, (_, set_name, label) in enumerate(class_keys[:_MAX_TRACE_COUNT]):
        merged_keys = class_keys[index::_MAX_TRACE_COUNT]
        rows = np.concatenate([rows_by_class[key] for key in merged_keys])
        name = label if set_name == "id" and label else f"{set_name}: {label}".removesuffix(": ")
        if len(merged_keys) > 1:
            name += f" and {len(merged_keys) - 1} more"
        symbol = _CLASS_SYMBOLS[index // len(PALETTE) % len(_CLASS_SYMBOLS)]
        traces.append(build_trace(rows, name, color=get_series_color(index), symbol=symbol))
    return traces
