"""How well the same detectors do on each model's features, as the mean over seeds ± one standard deviation."""

import streamlit as st

from oodscope import analysis
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import render_notice
from oodscope_dashboard.widgets.detector_controls import select_metric
from oodscope_dashboard.widgets.tables import render_downloadable_table

TITLE = "Models"


def render(context: PageContext) -> None:
    """Display the models' metrics on the selected OOD set, and their training curves."""
    context.snapshot.require_models(context.results.models)
    comparison_column, training_column = st.columns([3, 2])
    with comparison_column:
        if context.pool.has_ood_labels:
            _render_comparison(context)
        else:
            render_notice("Choose a set that is known to be OOD to compare the models.")
    with training_column:
        history = analysis.training_curves(context.results)
        if len(history):
            for measure in ("loss", "accuracy"):
                render_chart(figures.training_curves(history, measure), f"training-{measure}")


def _render_comparison(context: PageContext) -> None:
    metrics = context.results.table()
    with context.header_controls:
        metric = select_metric()
    pool_metrics = metrics[metrics["ood"] == context.pool.name]
    render_chart(figures.model_comparison(context.add_detector_titles(pool_metrics), metric), "models")
    accuracies = metrics.groupby("model", sort=False, as_index=False)[["seeds", "accuracy"]].first()
    render_downloadable_table(accuracies, "accuracy")
    if accuracies["accuracy"].isna().any():
        st.caption("Accuracy requires a classifier, and labels on the ID images.")
