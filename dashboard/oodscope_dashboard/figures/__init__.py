"""Plotly figures for the frames of `oodscope.analysis`. They need no Streamlit, so they also work in notebooks."""

from oodscope_dashboard.figures.audit_trends import plot_appearance_trend, plot_flag_trend
from oodscope_dashboard.figures.curves import histogram, precision_recall, roc
from oodscope_dashboard.figures.explanations import (
    deviations_by_direction,
    deviations_by_member,
    distances,
    percentiles,
)
from oodscope_dashboard.figures.files import save
from oodscope_dashboard.figures.rankings import class_ranking, correlations, intervals, metric_grid, model_comparison
from oodscope_dashboard.figures.risk_coverage import plot_risk_coverage
from oodscope_dashboard.figures.scatters import disagreement, image_map
from oodscope_dashboard.figures.trends import (
    k_sensitivity,
    purity,
    purity_by_share,
    purity_distribution,
    rarity,
    training_curves,
)

__all__ = [
    "class_ranking",
    "correlations",
    "deviations_by_direction",
    "deviations_by_member",
    "disagreement",
    "distances",
    "histogram",
    "image_map",
    "intervals",
    "k_sensitivity",
    "metric_grid",
    "model_comparison",
    "percentiles",
    "plot_appearance_trend",
    "plot_flag_trend",
    "plot_risk_coverage",
    "precision_recall",
    "purity",
    "purity_by_share",
    "purity_distribution",
    "rarity",
    "roc",
    "save",
    "training_curves",
]
