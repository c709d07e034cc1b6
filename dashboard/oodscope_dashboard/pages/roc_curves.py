"""How many OOD images each detector finds, and how many ID images it flags by mistake, at every threshold."""

from itertools import cycle

import streamlit as st

from oodscope import analysis
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.figures.style import wrap_text
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.detector_controls import TRANSDUCTIVE_FOOTNOTE, select_detectors

TITLE = "ROC and precision-recall curves"


def render(context: PageContext) -> None:
    """Display the ROC curves, precision-recall curves and score histograms of the selected detectors."""
    pool = context.require_ood_pool()
    detectors = select_detectors(context, "curves")
    curves = context.add_detector_titles(analysis.curves(pool, detectors))
    roc_column, precision_column = st.columns(2)
    with roc_column:
        render_chart(figures.roc(curves), "roc")
    with precision_column:
        render_chart(figures.precision_recall(curves), "precision-recall")
    if curves["uses_pool"].any():
        st.caption(TRANSDUCTIVE_FOOTNOTE)
    histogram_columns = cycle(st.columns(2))
    for index, detector in enumerate(detectors):
        with next(histogram_columns):
            bins = analysis.histogram(pool, detector)
            render_chart(figures.histogram(bins, wrap_text(context.format_detector(detector))), f"histogram-{index}")
