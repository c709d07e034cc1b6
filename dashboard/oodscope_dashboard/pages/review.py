"""Label flagged images one by one, or a whole cluster at once."""

import streamlit as st

from oodscope.api import VERDICT_VALUES, AuditResult, needs_ood_neighbors
from oodscope_dashboard.components.verdicts import SELECTED_AUDIT_SETS_KEY, render_review_workbench
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.server.review_routes import FlagSettings, ReviewFilters
from oodscope_dashboard.widgets.common import render_notice
from oodscope_dashboard.widgets.detector_controls import TRANSDUCTIVE_WARNING
from oodscope_dashboard.widgets.flag_settings import select_flag_settings
from oodscope_dashboard.widgets.url_state import (
    render_toggle,
    select_option,
    select_options,
    validate_options,
)

TITLE = "Review"
# The verdicts that each option includes. An image without a verdict has the empty string.
_VERDICT_FILTERS = {
    "not reviewed": [""],
    "any": ["", *VERDICT_VALUES],
    "OOD": ["ood"],
    "ID": ["id"],
    "unsure": ["unsure"],
}


def render(context: PageContext) -> None:
    """Display the review workbench for the selected flag settings and filters."""
    with context.header_controls:
        audit = select_flag_settings(context)
        filters = _select_filters(context, audit)
    if needs_ood_neighbors(audit.detector):
        render_notice(TRANSDUCTIVE_WARNING, "warning")
    if not audit.ranking["flagged"].any():
        render_notice(audit.summary)
    render_review_workbench(context, filters, audit)


def _select_filters(context: PageContext, audit: AuditResult) -> ReviewFilters:
    flag_settings = FlagSettings(
        snapshot_id=context.snapshot.snapshot_id,
        model=context.model_name,
        seed=context.run.seed,
        detector=audit.detector.label,
        rule=audit.rule,
    )
    verdict_filter = select_option("Verdict", "verdict", list(_VERDICT_FILTERS), width=150)
    with st.popover("Filters"):
        set_names = _select_audit_sets(audit)
        class_names = _select_predicted_classes(audit)
        includes_unflagged = render_toggle("Include every image that is not flagged", "unflagged", False)
        includes_novel = render_toggle("Include every image of a novel class", "novel", True)
        is_grouped = render_toggle("Group by similarity", "grouped", True)
    return ReviewFilters(
        flag_settings=flag_settings,
        verdicts=_VERDICT_FILTERS[verdict_filter],
        sets=set_names,
        classes=class_names,
        unflagged=includes_unflagged,
        novel=includes_novel and not context.snapshot.is_partial,  # A partial snapshot has no diagnosis.
        grouped=is_grouped,
    )


def _select_audit_sets(audit: AuditResult) -> list[str]:
    """Display the audit set filter if there are several sets, applying any selection made in the workbench."""
    set_names = list(audit.pools)
    if len(set_names) <= 1:
        validate_options("sets", set_names)
        return []
    if SELECTED_AUDIT_SETS_KEY in st.session_state:
        requested_names = st.session_state.pop(SELECTED_AUDIT_SETS_KEY)
        st.session_state["sets"] = [name for name in requested_names if name in set_names]
    return select_options("Audit set", "sets", set_names)


def _select_predicted_classes(audit: AuditResult) -> list[str]:
    class_names = sorted(set(audit.ranking["prediction"].unique()) - {""})
    if not class_names:
        validate_options("predicted", [])
        return []
    return select_options("Predicted class", "predicted", class_names)
