"""Figures of how the flag rate and the image statistics change from one audit set to the next."""

from collections.abc import Sequence

import numpy as np
from plotly.graph_objects import Figure

from oodscope.api import Diagnosis
from oodscope_dashboard.figures.style import (
    NEUTRAL_COLOR,
    OOD_COLOR,
    Trace,
    abbreviate_labels,
    build_figure,
    build_line_trace,
    escape_text,
    get_series_line_style,
)

_HEIGHT_PIXELS = 260
_MAX_TICK_LABEL_LENGTH = 18
_MAX_TICK_COUNT = 20
_APPEARANCE_STATISTICS = ("brightness", "contrast", "colour", "sharpness")


def plot_flag_trend(diagnoses: Sequence[Diagnosis], false_positive_rate: float | None = None) -> Figure:
    """Plot the percentage of each audit set's files that are flagged or unreadable, as stacked bars.

    Args:
        diagnoses: One diagnosis per audit set, in display order. Uses `set`, `images`, `flagged` and `unreadable`.
        false_positive_rate: The fraction of ID images that the rule flags, drawn as a dashed line. Default: no line.

    Returns:
        A bar chart with one bar per audit set.
    """
    file_counts = [diagnosis.images + diagnosis.unreadable for diagnosis in diagnoses]

    def build_bar_trace(name: str, counts: list[int], color: str) -> Trace:
        percentages = [100 * count / file_count for count, file_count in zip(counts, file_counts, strict=True)]
        hover_fields = _build_hover_fields(diagnoses)
        return {"type": "bar", "y": percentages, "name": name, "marker": {"color": color}, **hover_fields}

    flagged_counts = [diagnosis.flagged for diagnosis in diagnoses]
    unreadable_counts = [diagnosis.unreadable for diagnosis in diagnoses]
    traces = [build_bar_trace("flagged", flagged_counts, OOD_COLOR)]
    if any(unreadable_counts):
        traces.append(build_bar_trace("unreadable", unreadable_counts, NEUTRAL_COLOR))
    if false_positive_rate:
        x_range = [-0.5, len(diagnoses) - 0.5]
        style = {"color": NEUTRAL_COLOR, "dash": "dash"}
        traces.append(build_line_trace(x_range, [100 * false_positive_rate] * 2, "expected false positives", style))
    return build_figure(
        traces, _build_set_axis(diagnoses), "Files (%)", _HEIGHT_PIXELS, barmode="stack", showlegend=True
    )


def plot_appearance_trend(diagnoses: Sequence[Diagnosis]) -> Figure:
    """Plot how each audit set's brightness, contrast, colour and sharpness differ from those of the ID images.

    Args:
        diagnoses: One diagnosis per audit set, in display order. Uses `set`, and the log ratios in `gaps`.

    Returns:
        A line chart with one line per statistic, in percent.
    """
    set_indices = range(len(diagnoses))
    hover_fields = _build_hover_fields(diagnoses)
    traces = []
    for index, statistic in enumerate(_APPEARANCE_STATISTICS):
        percentages = [
            100 * np.expm1(diagnosis.appearance_differences.get(statistic, np.nan)) for diagnosis in diagnoses
        ]
        style = get_series_line_style(index)
        traces.append(
            build_line_trace(set_indices, percentages, statistic, style, mode="lines+markers", **hover_fields)
        )
    y_axis = {
        "title": "Change from ID images (%)",
        "zeroline": True,
        "zerolinecolor": NEUTRAL_COLOR,
        "autorangeoptions": {"include": [-20, 20]},
    }
    return build_figure(traces, _build_set_axis(diagnoses), y_axis, _HEIGHT_PIXELS)


def _build_set_axis(diagnoses: Sequence[Diagnosis]) -> Trace:
    abbreviations = abbreviate_labels([diagnosis.set for diagnosis in diagnoses], _MAX_TICK_LABEL_LENGTH)
    labels = [escape_text(abbreviations[diagnosis.set]) for diagnosis in diagnoses]
    step = len(labels) // _MAX_TICK_COUNT + 1
    return {"tickvals": list(range(0, len(labels), step)), "ticktext": labels[::step]}


def _build_hover_fields(diagnoses: Sequence[Diagnosis]) -> Trace:
    set_names = [escape_text(diagnosis.set) for diagnosis in diagnoses]
    return {"hovertext": set_names, "hovertemplate": "%{hovertext}: %{y:.1f}%"}
