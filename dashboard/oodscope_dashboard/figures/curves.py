"""ROC curves, precision-recall curves and score histograms."""

import pandas as pd
from plotly.graph_objects import Figure

from oodscope_dashboard.figures.style import (
    ID_COLOR,
    NEUTRAL_COLOR,
    OOD_COLOR,
    Trace,
    build_figure,
    build_line_trace,
    group_by_detector,
)

_BASELINE_STYLE = {"color": NEUTRAL_COLOR, "dash": "dot", "width": 1}


def roc(curves: pd.DataFrame) -> Figure:
    """Plot each detector's ROC curve, with OOD as the positive class.

    Args:
        curves: A frame from `analysis.curves`. Uses the columns `detector`, `uses_pool`, `fpr` and `tpr`. The
            legend shows the optional column `auroc`.

    Returns:
        A line chart with one line per detector, and the diagonal of a random detector.
    """
    traces = _build_detector_traces(curves, "fpr", "tpr", "auroc")
    traces.append(build_line_trace([0, 1], [0, 1], "chance", _BASELINE_STYLE))
    return build_figure(traces, "Fraction of ID images flagged (FPR)", "Fraction of OOD images flagged (TPR)")


def precision_recall(curves: pd.DataFrame) -> Figure:
    """Plot each detector's precision-recall curve, with OOD as the positive class.

    Args:
        curves: A frame from `analysis.curves`. Uses the columns `detector`, `uses_pool`, `tpr`, `precision` and
            `chance`. The legend shows the optional column `aupr`.

    Returns:
        A line chart with one line per detector, and a horizontal line at the precision of a random detector.
    """
    baseline = curves["chance"].iloc[0]
    traces = _build_detector_traces(curves, "tpr", "precision", "aupr")
    traces.append(build_line_trace([0, 1], [baseline, baseline], f"chance, {baseline:.2f}", _BASELINE_STYLE))
    y_axis = {"title": "Fraction of flags that are OOD (precision)", "range": [0, 1.02]}
    return build_figure(traces, "Fraction of OOD images flagged (recall)", y_axis)


def histogram(bins: pd.DataFrame, title: str = "Score", threshold: float | None = None, height: int = 240) -> Figure:
    """Plot one detector's score distributions for the ID set and the OOD set.

    Args:
        bins: A frame from `analysis.histogram`. Uses the columns `set`, `low`, `high`, `share` and `logarithmic`.
        title: The score's name on the x axis. Plotly interprets HTML tags in it, so escape any user text.
        threshold: A score to mark with a vertical line, clamped to the range of the bins. Default: no line.
        height: The figure's height in pixels.

    Returns:
        Two overlaid step histograms.
    """
    traces = []
    for (set_name, rows), color in zip(bins.groupby("set", sort=False), (ID_COLOR, OOD_COLOR), strict=True):
        edges = [*rows["low"], rows["high"].iloc[-1]]
        fractions = [*rows["share"], rows["share"].iloc[-1]]
        name = "ID" if set_name == "id" else set_name
        style = {"color": color, "shape": "hv", "width": 1.5}
        traces.append(build_line_trace(edges, fractions, name, style, fill="tozeroy"))
    x_axis = {
        "title": f"{title} (higher is more OOD)",
        "type": "log" if bins["logarithmic"].iloc[0] else "linear",
        "exponentformat": "e",
    }
    y_axis = {"title": "Fraction of the set", "tickformat": ".0%"}
    figure = build_figure(traces, x_axis, y_axis, height)
    if threshold is not None:
        x = min(max(threshold, bins["low"].min()), bins["high"].max())
        figure.add_shape(type="line", x0=x, x1=x, y0=0, y1=1, yref="paper", line={"color": NEUTRAL_COLOR, "width": 4})
        figure.update_layout(dragmode=False, hovermode=False)
    return figure


def _build_detector_traces(curves: pd.DataFrame, x_column: str, y_column: str, metric: str) -> list[Trace]:
    traces = []
    for rows, name, style in group_by_detector(curves):
        legend_name = f"{name}, {rows[metric].iloc[0]:.3f}" if metric in rows else name
        traces.append(build_line_trace(rows[x_column], rows[y_column], legend_name, style))
    return traces
