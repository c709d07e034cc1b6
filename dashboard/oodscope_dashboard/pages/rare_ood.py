"""Benchmarks are about half OOD, but real data seldom is. Does a detector still work as OOD images become rarer?"""

import streamlit as st

from oodscope import analysis
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.detector_controls import TRANSDUCTIVE_FOOTNOTE, select_detectors, select_metric
from oodscope_dashboard.widgets.tables import render_table_downloads

TITLE = "Rare OOD"


def render(context: PageContext) -> None:
    """Display the selected metric and the neighbour purity against the OOD prevalence."""
    pool = context.require_ood_pool()
    with context.header_controls:
        metric = select_metric()
    detectors = select_detectors(context, "thinned", default_count=5)
    metric_column, purity_column = st.columns(2)
    with metric_column, st.spinner("Scoring each sample", show_time=True):
        metrics = analysis.rarity(pool, detectors)
        render_chart(figures.rarity(context.add_detector_titles(metrics), metric), "rarity")
    with purity_column:
        purity = analysis.purity_by_share(pool)
        render_chart(figures.purity_by_share(purity), "purity-by-share")
    st.caption("Means over repeated samples, with neighbours recomputed in each. Bands show ± one standard deviation.")
    if metrics["uses_pool"].any():
        st.caption(TRANSDUCTIVE_FOOTNOTE)
    render_table_downloads("rarity", metrics.assign(ood=pool.name, model=context.model_name, seed=context.run.seed))
