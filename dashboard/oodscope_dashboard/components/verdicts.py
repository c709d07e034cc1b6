"""Components for entering verdicts. They handle keys in the browser, and post to `server.review_routes`."""

from typing import Any

import streamlit as st

from oodscope.api import AuditResult, estimate_aspect_ratio, list_training_classes, supports_anomaly_maps
from oodscope_dashboard.components import get_component
from oodscope_dashboard.figures.style import format_finding
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.server.review_routes import ReviewFilters, get_study_id

SELECTED_AUDIT_SETS_KEY = "_selected_audit_sets"


def render_review_workbench(context: PageContext, filters: ReviewFilters, audit: AuditResult) -> None:
    """Display the review grid for the images of `audit` that match `filters`.

    When the user selects audit sets in it, their names are stored in `st.session_state[SELECTED_AUDIT_SETS_KEY]`.
    """

    def store_selected_sets() -> None:
        st.session_state[SELECTED_AUDIT_SETS_KEY] = st.session_state["review"]["select_sets"]["names"]

    first_pool = next(iter(audit.pools.values()))
    data = {
        "filters": filters.model_dump(),
        "auditSets": _serialize_audit_sets(context, audit),
        "hasHeatmaps": supports_anomaly_maps(context.run),
        "aspectRatio": estimate_aspect_ratio(first_pool.target_set),
    }
    get_component("review")(
        key="review",
        data=data | build_verdict_bar_data(context),
        on_select_sets_change=store_selected_sets,
        on_stale_change=lambda: None,  # the event only needs to trigger a rerun
    )


def build_verdict_bar_data(context: PageContext) -> dict[str, Any]:
    """Return the data that a component needs for its verdict bar."""
    results = context.results
    return {
        "studyId": get_study_id(results),
        "canEditVerdicts": bool(context.study_manager),
        "trainingClassNames": list_training_classes(results),
        "verdictClassNames": results.verdicts.list_labels(),
    }


def _serialize_audit_sets(context: PageContext, audit: AuditResult) -> list[dict[str, str]]:
    # A partial snapshot has too few ID images for a diagnosis: even obvious outliers could be reported as normal.
    if context.snapshot.is_partial:
        sentence = "The diagnosis is not available yet."
        return [_serialize_audit_set(set_name, "partial", sentence) for set_name in audit.pools]
    return [
        _serialize_audit_set(diagnosis.set, diagnosis.finding, diagnosis.sentence)
        for diagnosis in context.results.diagnose(audit)
    ]


def _serialize_audit_set(set_name: str, finding: str, sentence: str) -> dict[str, str]:
    return {"name": set_name, "finding": finding, "findingTitle": format_finding(finding), "diagnosis": sentence}
