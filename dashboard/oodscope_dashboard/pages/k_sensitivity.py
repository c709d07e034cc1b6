"""How much do the results of the nearest-neighbour detectors depend on K, the number of neighbours?"""

from itertools import cycle

import streamlit as st

from oodscope import analysis
from oodscope.api import METRIC_TITLES
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.detector_controls import TRANSDUCTIVE_FOOTNOTE, select_detectors
from oodscope_dashboard.widgets.tables import render_table_downloads

TITLE = "K sensitivity"


def render(context: PageContext) -> None:
    """Display each metric against K for the selected detectors."""
    pool = context.require_ood_pool()
    detectors = select_detectors(context, "with-k", only_with_k=True)
    with st.spinner("Scoring at every K", show_time=True):
        sweep = analysis.k_sensitivity(context.results, pool.name, context.model_name, detectors)
    titled_sweep = context.add_detector_titles(sweep)
    for metric, column in zip(METRIC_TITLES, cycle(st.columns(2))):
        with column:
            render_chart(figures.k_sensitivity(titled_sweep, metric, height=330), f"k-{metric}")
    if context.seed_count > 1:
        st.caption("Bands show ± one standard deviation over seeds.")
    if sweep["uses_pool"].any():
        st.caption(TRANSDUCTIVE_FOOTNOTE)
    render_table_downloads("k-sensitivity", sweep.assign(ood=pool.name, model=context.model_name))
