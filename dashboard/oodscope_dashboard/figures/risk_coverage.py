"""The risk–coverage curve."""

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from oodscope_dashboard.figures.style import NEUTRAL_COLOR, build_figure, build_line_trace, group_by_detector

_MAX_POINT_COUNT = 400
_TARGET_STYLE = {"color": NEUTRAL_COLOR, "dash": "dot", "width": 1}


def plot_risk_coverage(curves: pd.DataFrame, target_accuracy: float | None = None) -> Figure:
    """Plot the classifier's error rate on the images that each detector accepts, against the fraction accepted.

    Args:
        curves: One or more frames from `analysis.compute_risk_coverage`, concatenated. Uses the columns `detector`,
            `uses_pool`, `coverage` and `risk`.
        target_accuracy: An accuracy, from 0 to 1, whose risk is marked with a horizontal line. Default: no line.

    Returns:
        A line chart with one line per detector. Lower is better.
    """
    traces = []
    for rows, name, style in group_by_detector(curves):
        point_indices = np.unique(np.linspace(0, len(rows) - 1, _MAX_POINT_COUNT).round().astype(int))
        points = rows.iloc[point_indices]
        traces.append(build_line_trace(points["coverage"], points["risk"], name, style))
    if target_accuracy is not None:
        target_name = f"{100 * target_accuracy:g}% accuracy"
        traces.append(build_line_trace([0, 1], [1 - target_accuracy] * 2, target_name, _TARGET_STYLE))
    x_axis = {"title": "Images accepted (coverage)", "tickformat": "~%", "range": [0, 1.01]}
    y_axis = {"title": "Accepted but OOD or misclassified (risk)", "tickformat": "~%", "rangemode": "tozero"}
    return build_figure(traces, x_axis, y_axis, showlegend=True)
