"""Figures of metrics and neighbour purity against K and the OOD prevalence, and training curves."""

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from oodscope_dashboard.figures.style import (
    ID_COLOR,
    OOD_COLOR,
    Trace,
    build_band_trace,
    build_figure,
    build_line_trace,
    format_metric_axis_title,
    get_series_color,
    group_by_detector,
)

_K_AXIS_TITLE = "K, the number of neighbours"
_PURITY_AXIS: Trace = {"title": "Neighbours that are OOD (%)", "range": [-2, 102]}
_COMPACT_HEIGHT_PIXELS = 300


def k_sensitivity(sweep: pd.DataFrame, metric: str = "auroc", height: int = 400) -> Figure:
    """Plot a metric against K, the number of neighbours, for each detector.

    Args:
        sweep: A frame from `analysis.k_sensitivity`. Uses the columns `detector`, `uses_pool`, `k`, `<metric>` and
            `<metric>_sd`.
        metric: The metric to plot.
        height: The figure's height in pixels.

    Returns:
        A line chart. With several seeds, each line has a band of ± one standard deviation.
    """
    traces = _build_detector_traces(sweep, "k", metric)
    y_title = format_metric_axis_title(metric, "<br>")
    return build_figure(traces, _K_AXIS_TITLE, y_title, height, showlegend=True)


def rarity(shares: pd.DataFrame, metric: str = "auroc") -> Figure:
    """Plot a metric against the OOD prevalence, the fraction of the pool that is OOD, for each detector.

    Args:
        shares: A frame from `analysis.rarity`. Uses the columns `detector`, `uses_pool`, `share`, `<metric>` and
            `<metric>_sd`.
        metric: The metric to plot.

    Returns:
        A line chart with a logarithmic x axis, and bands of ± one standard deviation over the samples.
    """
    traces = _build_detector_traces(shares, "share", metric)
    y_title = format_metric_axis_title(metric, "<br>")
    return build_figure(traces, _build_prevalence_axis(shares), y_title, showlegend=True)


def purity_by_share(shares: pd.DataFrame) -> Figure:
    """Plot the percentage of pool neighbours that are OOD against the OOD prevalence.

    Args:
        shares: A frame from `analysis.purity_by_share`. Uses the columns `share`, `ood_ood`, `id_ood`, `ood_ood_sd` and
            `id_ood_sd`.

    Returns:
        A line chart with one line for the neighbours of OOD images and one for those of ID images.
    """
    traces = [
        *_build_line_with_band(shares, "share", "ood_ood", "of OOD images (OOD-OOD %)", {"color": OOD_COLOR}),
        *_build_line_with_band(shares, "share", "id_ood", "of ID images (ID-OOD %)", {"color": ID_COLOR}),
    ]
    return build_figure(traces, _build_prevalence_axis(shares), _PURITY_AXIS)


def purity(by_k: pd.DataFrame) -> Figure:
    """Plot the percentage of the K nearest pool neighbours that are OOD against K, for each OOD set.

    Args:
        by_k: A frame from `analysis.purity`. Uses the columns `ood`, `k`, `ood_ood` and `id_ood`.

    Returns:
        A line chart. Solid lines are for the neighbours of OOD images, and dashed lines for those of ID images.
    """
    traces = []
    for index, (set_name, rows) in enumerate(by_k.groupby("ood", sort=False)):
        solid_style = {"color": get_series_color(index), "width": 2.5}
        dashed_style = solid_style | {"dash": "dash"}
        group = str(index)
        traces += [
            build_line_trace(rows["k"], rows["ood_ood"], set_name, solid_style, legendgroup=group),
            build_line_trace(rows["k"], rows["id_ood"], set_name, dashed_style, legendgroup=group, showlegend=False),
        ]
    return build_figure(traces, _K_AXIS_TITLE, _PURITY_AXIS, _COMPACT_HEIGHT_PIXELS)


def purity_distribution(images: pd.DataFrame) -> Figure:
    """Plot the distribution, over images, of the percentage of pool neighbours that are OOD.

    Args:
        images: A frame from `analysis.purity_by_image`. Uses the columns `is_ood` and `ood_share`.

    Returns:
        A bar chart with one series for the ID images and one for the OOD images.
    """
    traces = []
    for is_ood, name, color in ((False, "ID images", ID_COLOR), (True, "OOD images", OOD_COLOR)):
        ood_fractions = images.loc[images["is_ood"] == is_ood, "ood_share"]
        unique_fractions, counts = np.unique(ood_fractions, return_counts=True)
        trace = {
            "type": "bar",
            "x": list(100 * unique_fractions),
            "y": list(counts / counts.sum()),
            "name": name,
            "marker": {"color": color},
        }
        traces.append(trace)
    y_axis = {"title": "Fraction of the images", "tickformat": ".0%"}
    return build_figure(traces, _PURITY_AXIS["title"], y_axis, _COMPACT_HEIGHT_PIXELS)


def training_curves(history: pd.DataFrame, measure: str = "loss") -> Figure:
    """Plot the training loss or accuracy against the epoch.

    Args:
        history: A frame from `analysis.training_curves`. Uses the columns `model`, `seed`, `epoch` and `<measure>`.
        measure: "loss" or "accuracy".

    Returns:
        A line chart with one line per seed, coloured by model.
    """
    traces = []
    for model_index, (model_name, model_rows) in enumerate(history.groupby("model", sort=False)):
        style = {"color": get_series_color(model_index), "width": 1.5}
        for seed_index, (_, rows) in enumerate(model_rows.groupby("seed")):
            trace = build_line_trace(
                rows["epoch"],
                rows[measure],
                model_name,
                style,
                mode="lines+markers",
                legendgroup=str(model_index),
                showlegend=seed_index == 0,
            )
            traces.append(trace)
    return build_figure(traces, "Epoch", f"Training {measure}", _COMPACT_HEIGHT_PIXELS, showlegend=True)


def _build_line_with_band(rows: pd.DataFrame, x_column: str, y_column: str, name: str, style: Trace) -> list[Trace]:
    """Return a line, over a band of ± one standard deviation if the column `<y_column>_sd` has no missing value."""
    x = rows[x_column]
    means = rows[y_column]
    standard_deviations = rows[f"{y_column}_sd"]
    line_trace = build_line_trace(x, means, name, style)
    if standard_deviations.isna().any():
        return [line_trace]
    band_trace = build_band_trace(x, means - standard_deviations, means + standard_deviations, style["color"])
    return [band_trace, line_trace]


def _build_detector_traces(frame: pd.DataFrame, x_column: str, metric: str) -> list[Trace]:
    traces = []
    for rows, name, style in group_by_detector(frame):
        traces += _build_line_with_band(rows, x_column, metric, name, style)
    return traces


def _build_prevalence_axis(frame: pd.DataFrame) -> Trace:
    return {
        "title": "OOD prevalence in the pool",
        "type": "log",
        "tickvals": sorted(set(frame["share"])),
        "tickformat": ".1~%",
        "range": [-2.35, -0.25],  # log10 of 0.45% and 56%
    }
