"""The controls for the detector and the error rate that flag the images of audit sets."""

import html

import streamlit as st

from oodscope import InvalidInputError
from oodscope.api import AuditResult, FlagRule
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import render_notice
from oodscope_dashboard.widgets.detector_controls import render_detector_settings, select_detector
from oodscope_dashboard.widgets.url_state import render_number_input, select_option

_FPR_OPTION = "false-alarm rate"
_FDR_OPTION = "false discovery rate"


def select_flag_settings(context: PageContext) -> AuditResult:
    """Display the "Flags" popover beside the settings in force, and return the audit for those settings."""
    if not context.results.list_pool_names("audit"):
        raise InvalidInputError("The study has no audit set. Add one on the Data page.")
    settings_slot = st.container(width="content")
    with st.popover("Flags"):
        summary_slot = st.container()
        with st.container(horizontal=True):
            rate_type = select_option("Limit the", "rule", [_FPR_OPTION, _FDR_OPTION], width=190)
            rate_percent = render_number_input("to (%)", "rate", 0.01, 50.0, 5.0, step=1.0, width=120)
        detector = select_detector(context.pool, key="flagged-by", default=context.run.default_audit_detector)
        detector = render_detector_settings(context.pool, detector, "flagged-by")
    rule = FlagRule(rate_percent / 100, discovery=rate_type == _FDR_OPTION)
    audit = context.results.flag(model=context.model_name, seed=context.run.seed, detector=detector, rule=rule)
    detector_title = context.format_detector(audit.detector)
    settings_slot.html(
        f'<div class="flag-settings"><b>{html.escape(detector_title)}</b> {rule.title} {rate_percent:g}%</div>'
    )
    with summary_slot:
        render_notice(f"{detector_title}: {audit.summary}")
    return audit
