"""Which model and detector best find a class that they have not seen, estimated from the training set alone."""

import pandas as pd
import streamlit as st

from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import render_notice, render_result_warning, run_with_progress
from oodscope_dashboard.widgets.detector_controls import TRANSDUCTIVE_FOOTNOTE
from oodscope_dashboard.widgets.tables import render_downloadable_table

TITLE = "Without an OOD set"
_STARTED_SNAPSHOT_KEY = "_selection_snapshot_id"
_MAX_PLOTTED_ROW_COUNT = 10


def render(context: PageContext) -> None:
    """Display the recommendation and the ranking of `oodscope select`, once the user has asked for them."""
    results = context.results
    snapshot = context.snapshot
    snapshot.require_models(results.models)
    if st.session_state.get(_STARTED_SNAPSHOT_KEY) != snapshot.snapshot_id:
        render_notice("The benchmark refits every detector several times, so its first run may take minutes.", "plain")
        st.button("Rank the detectors", type="primary", on_click=_record_start, args=(snapshot.snapshot_id,))
        return

    selection = run_with_progress(results.build_selection, "Ranking the detectors")
    benchmark_note, *other_notes = selection.notes
    render_notice(selection.summary, "answer")
    render_result_warning(benchmark_note)
    render_chart(figures.intervals(_build_plotted_rows(context, selection.table)), "selection")
    st.caption(f"◆ marks the recommendation. Bars are 95% confidence intervals. {TRANSDUCTIVE_FOOTNOTE}")
    render_downloadable_table(selection.table, "selection")
    for note in other_notes:
        render_notice(note, "plain")


def _record_start(snapshot_id: int) -> None:
    st.session_state[_STARTED_SNAPSHOT_KEY] = snapshot_id


def _build_plotted_rows(context: PageContext, table: pd.DataFrame) -> pd.DataFrame:
    """Return the best rows and the recommended row of `table`, with the columns that `figures.intervals` reads."""
    rows = context.add_detector_titles(table[(table.index < _MAX_PLOTTED_ROW_COUNT) | table["recommended"]])
    rows = rows.sort_values("uses_pool", kind="stable")  # The figure draws a line above the transductive rows.
    if table["model"].nunique() > 1:
        rows = rows.assign(title=rows["title"] + " (" + rows["model"] + ")")
    return rows.assign(
        value=rows["auroc"], low=rows["auroc_low"], high=rows["auroc_high"], tied_with_best=rows["recommended"]
    )
