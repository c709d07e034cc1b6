"""A diagnosis of each audit set (a batch of unlabelled images): normal, outliers, a novel class, or covariate shift."""

import html

import streamlit as st

from oodscope.api import (
    Diagnosis,
    add_settings_columns,
    build_review_table,
    build_summary_table,
    compute_review_progress,
)
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.components.gallery import render_set_gallery
from oodscope_dashboard.figures.style import format_finding
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import render_notice
from oodscope_dashboard.widgets.flag_settings import select_flag_settings
from oodscope_dashboard.widgets.tables import render_table_downloads

TITLE = "Audit"
_DEFAULT_CARD_COUNT = 12
_EXAMPLES_PER_CARD = 6


def render(context: PageContext) -> None:
    """Display a card for each audit set, in the study's order, and the trends across the sets."""
    with context.header_controls:
        audit = select_flag_settings(context)
    with st.spinner("Diagnosing the audit sets", show_time=True):
        diagnoses = context.results.diagnose(audit)
    expectation_slot = st.container()
    review_table = build_review_table(context.results, audit)
    reviewed_counts = compute_review_progress(review_table)["done"]

    displayed_diagnoses = diagnoses
    toggle_label = f"Show all {len(diagnoses)}, and not only the last {_DEFAULT_CARD_COUNT}"
    if len(diagnoses) > _DEFAULT_CARD_COUNT and not st.toggle(toggle_label):
        displayed_diagnoses = diagnoses[-_DEFAULT_CARD_COUNT:]
    with st.container(horizontal=True, key="audit-set-cards"):
        for card_index, diagnosis in enumerate(displayed_diagnoses):
            with st.container(border=True, height="stretch"):
                _render_card(context, diagnosis, int(reviewed_counts[diagnosis.set]), card_index)

    if len(diagnoses) > 1:
        flag_column, appearance_column = st.columns(2)
        false_positive_rate = None if audit.rule.discovery else audit.rule.rate
        with flag_column:
            render_chart(figures.plot_flag_trend(diagnoses, false_positive_rate), "flag-trend")
        if any(diagnosis.appearance_differences for diagnosis in diagnoses):
            with appearance_column:
                render_chart(figures.plot_appearance_trend(diagnoses), "appearance-trend")
    summary_table = build_summary_table(diagnoses)
    render_table_downloads("audit-sets", add_settings_columns(summary_table, audit))
    with expectation_slot, st.spinner("Estimating the recall on unseen classes", show_time=True):
        expectation = context.results.estimate_recall(audit)
        render_notice(str(expectation), "warning" if expectation.advice else "plain")


def _render_card(context: PageContext, diagnosis: Diagnosis, reviewed_count: int, card_index: int) -> None:
    st.html(
        f'<div class="audit-set-title"><b>{html.escape(diagnosis.set)}</b>'
        f'<span class="finding" data-finding="{diagnosis.finding}">{format_finding(diagnosis.finding)}</span></div>'
    )
    render_notice(diagnosis.sentence, "plain")
    with st.container(horizontal=True, vertical_alignment="center"):
        if st.button("Review", key=f"review-{card_index}"):
            context.switch_page("review", sets=diagnosis.set)
        flag_text = f"{diagnosis.flagged:,} of {diagnosis.images:,} images are flagged"
        st.caption(f"{flag_text}, and {reviewed_count:,} of those reviewed.")
    render_set_gallery(context.run, diagnosis.set, diagnosis.examples[:_EXAMPLES_PER_CARD], f"examples-{card_index}")
