"""Figures that explain the scores of a single image."""

import pandas as pd
from plotly.graph_objects import Figure

from oodscope_dashboard.figures.style import (
    ID_COLOR,
    NEUTRAL_COLOR,
    OOD_COLOR,
    build_band_trace,
    build_figure,
    build_line_trace,
    build_row_axis,
    build_row_trace_fields,
    format_detector_labels,
)

_DEFAULT_FLAG_PERCENTILE = 95
_HEIGHT_PIXELS = 300
_TRAINING_BAND_NAME = "90% of training images"


def percentiles(frame: pd.DataFrame) -> Figure:
    """Plot the percentile of one image's score among the ID images' scores, for each detector.

    Args:
        frame: A frame from `Subject.percentiles`. Uses the columns `detector`, `uses_pool`, `score` and `percentile`.

    Returns:
        A horizontal bar chart. Bars above the 95th percentile, the default flag threshold, have the OOD colour.
    """
    labels = format_detector_labels(frame)
    colors = [OOD_COLOR if percentile > _DEFAULT_FLAG_PERCENTILE else ID_COLOR for percentile in frame["percentile"]]
    bar_trace = {
        "type": "bar",
        "orientation": "h",
        "x": list(frame["percentile"]),
        **build_row_trace_fields(labels, "score %{customdata:.4g}"),
        "name": "",
        "texttemplate": "%{x:.1f}",
        "marker": {"color": colors},
        "customdata": list(frame["score"]),
        "constraintext": "none",
        "textangle": 0,
        "textfont": {"size": 11},
    }
    figure = build_figure(
        [bar_trace],
        x_axis={"title": "ID images that<br>score lower (%)", "range": [0, 100]},
        y_axis=build_row_axis(labels),
        height=88 + 18 * len(labels),
        margin={"l": 10, "r": 15, "t": 18, "b": 10},
    )
    return figure.add_shape(
        type="line",
        x0=_DEFAULT_FLAG_PERCENTILE,
        x1=_DEFAULT_FLAG_PERCENTILE,
        y0=0,
        y1=1,
        yref="paper",
        layer="below",
        line={"color": NEUTRAL_COLOR, "dash": "dot", "width": 1},
    )


def distances(frame: pd.DataFrame) -> Figure:
    """Plot one image's cosine distance to its k-th nearest training image, against the same for ID images.

    Args:
        frame: A frame from `Subject.distances`. Uses the columns `k`, `image`, `median`, `low` and `high`.

    Returns:
        A line chart of the image and the ID median, with a band that contains 90% of the ID images.
    """
    traces = [
        build_band_trace(frame["k"], frame["low"], frame["high"], ID_COLOR, "90% of ID images"),
        build_line_trace(frame["k"], frame["median"], "ID median", {"color": ID_COLOR}),
        build_line_trace(frame["k"], frame["image"], "this image", {"color": NEUTRAL_COLOR, "width": 4}),
    ]
    return build_figure(traces, "Training neighbour, nearest first", "Cosine distance", _HEIGHT_PIXELS)


def deviations_by_direction(frame: pd.DataFrame) -> Figure:
    """Plot one image's deviation from its closest class along each principal direction.

    Args:
        frame: `by_direction` of `analysis.deviations`. Uses the columns `direction`, `image`, `mean`, `low` and `high`.

    Returns:
        Markers for the image, a line for the mean of its group, and a band that contains 90% of the training images.
    """
    directions = frame["direction"]
    traces = [
        build_band_trace(directions, frame["low"], frame["high"], ID_COLOR, _TRAINING_BAND_NAME),
        build_line_trace(
            directions, frame["image"], "this image", {"color": NEUTRAL_COLOR}, mode="markers", marker={"size": 4}
        ),
        build_line_trace(directions, frame["mean"], "mean of its group", {"color": OOD_COLOR, "width": 1.5}),
    ]
    return build_figure(
        traces, "Principal direction, by decreasing variance", "Deviation from the class", _HEIGHT_PIXELS
    )


def deviations_by_member(frame: pd.DataFrame) -> Figure:
    """Plot the sum of squared deviations for one image and for each pool neighbour in its group.

    Args:
        frame: `by_member` of `analysis.deviations`. Uses the columns `member`, `cost`, `is_ood`, `low` and `high`.

    Returns:
        A bar chart with one bar per member, over a band that contains 90% of the training images.
    """
    bar_trace = {
        "type": "bar",
        "x": list(frame["member"]),
        "y": list(frame["cost"]),
        "showlegend": False,
        "name": "",
        "marker": {"color": [OOD_COLOR if is_ood else ID_COLOR for is_ood in frame["is_ood"]]},
    }
    x_range = [-0.5, len(frame) - 0.5]
    first_row = frame.iloc[0]
    band_trace = build_band_trace(
        x_range, [first_row["low"]] * 2, [first_row["high"]] * 2, NEUTRAL_COLOR, _TRAINING_BAND_NAME
    )
    return build_figure(
        [band_trace, bar_trace],
        x_axis="Group member (0 is this image)",
        y_axis="Sum of squared deviations",
        height=_HEIGHT_PIXELS,
        showlegend=True,
    )
