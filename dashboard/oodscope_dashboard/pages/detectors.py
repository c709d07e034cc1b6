"""What two detectors compute, and whether the difference between their results is statistically significant."""

import streamlit as st

from oodscope import Detector
from oodscope.api import METRIC_TITLES, compute_mean_metrics, describe_paired_test, rank_detectors
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import render_notice
from oodscope_dashboard.widgets.detector_controls import (
    get_supported_detector,
    render_detector_settings,
    select_detector_label,
)
from oodscope_dashboard.widgets.tables import render_downloadable_table

TITLE = "Detectors"
_QUERY_PARAMETERS = ("one", "other")


def render(context: PageContext) -> None:
    """Display two detectors side by side, below a paired test of their difference."""
    pool = context.require_ood_pool()
    test_slot = st.container()
    columns = dict(zip(_QUERY_PARAMETERS, st.columns(2, border=True), strict=True))
    default_detectors = (rank_detectors(pool) * 2)[:2]  # The best two, or the only one twice.

    # Both selectors are rendered before either detector can raise an error.
    labels = {}
    metric_slots = []
    for key, default_detector in zip(_QUERY_PARAMETERS, default_detectors, strict=True):
        with columns[key]:
            labels[key] = select_detector_label(pool, "Detector", key, default_detector)
            metric_slots.append(st.container())
    detectors = []
    for key, column in columns.items():
        with column:
            detector = get_supported_detector(pool, labels[key])
            detectors.append(render_detector_settings(pool, detector, key))

    for detector, metric_slot in zip(detectors, metric_slots, strict=True):
        with metric_slot, st.spinner("Scoring", show_time=True):
            _render_metrics(context, detector)
    with test_slot, st.spinner("Resampling", show_time=True):
        _render_paired_test(context, *detectors)


def _render_metrics(context: PageContext, detector: Detector) -> None:
    values = compute_mean_metrics(context.results, detector, context.pool.name, context.model_name)
    metric_texts = [f"{title} {values[metric]:.3f}" for metric, title in METRIC_TITLES.items()]
    render_notice(f"{context.format_detector(detector)}: {', '.join(metric_texts)}", "plain")


def _render_paired_test(context: PageContext, first: Detector, second: Detector) -> None:
    ood_name = context.pool.name
    test_result = context.results.compare(first, second, ood_name, context.model_name)
    render_notice(describe_paired_test(test_result, context.format_detector(first), context.format_detector(second)))
    table = test_result.drop(columns="p_value").replace({"metric": METRIC_TITLES})
    render_downloadable_table(
        table, "paired-test", first=first.label, second=second.label, ood=ood_name, model=context.model_name
    )
    seed_note = f"Means over {context.seed_count} seeds. " if context.seed_count > 1 else ""
    st.caption(
        f"{seed_note}Each p-value is corrected for comparing the better detector with every other, as on the Overview. "
        "The confidence intervals are uncorrected, so one may exclude 0 although its p-value is not below 0.05."
    )
