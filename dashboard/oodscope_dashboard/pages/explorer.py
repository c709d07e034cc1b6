"""Select images in any view, and the others follow."""

import time

import pandas as pd
import streamlit as st

from oodscope import Detector, analysis
from oodscope.api import (
    ImageSet,
    Pool,
    get_selectable_detectors,
    has_labels,
    is_transductive,
    rank_detectors,
)
from oodscope_dashboard import figures
from oodscope_dashboard.components import get_component
from oodscope_dashboard.components.chart import format_page_warnings, render_chart
from oodscope_dashboard.components.verdicts import build_verdict_bar_data
from oodscope_dashboard.figures.style import ID_COLOR, ROLE_COLORS
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import render_notice
from oodscope_dashboard.widgets.detector_controls import (
    TRANSDUCTIVE_FOOTNOTE,
    render_detector_popover,
    select_detector,
    select_metric,
)
from oodscope_dashboard.widgets.tables import render_downloadable_table

TITLE = "UMAP Explorer"
_MAX_RANKED_CLASSES = 20


def render(context: PageContext) -> None:
    """Display the linked views and, below them, the analyses that do not depend on the selection."""
    pool = context.pool
    default_detector = pool.run.default_detector if pool.has_ood_labels else pool.run.default_audit_detector
    with context.header_controls:
        detector = render_detector_popover(pool, select_detector(pool, default=default_detector), "detector")
    _render_linked_views(context, detector)
    if pool.has_ood_labels:
        class_section = st.expander("Metrics by class", key="class-metrics", on_change="rerun")
        if class_section.open:
            with class_section:
                _render_class_metrics(context, detector)
    if len(pool.run.detectors) > 1:
        correlation_section = st.expander("Rank correlation between detectors", key="correlation", on_change="rerun")
        if correlation_section.open:
            with correlation_section:
                _render_correlations(context)


def _render_linked_views(context: PageContext, detector: Detector) -> None:
    """Mount the component, which keeps its own state in the URL and reads its data from `server.explorer`."""
    results = context.results
    pool = context.pool
    labels = [*get_selectable_detectors(pool.run), detector.label]
    snapshot = context.snapshot
    # A partial snapshot has scores only for the first model.
    scored_names = (
        [] if snapshot.is_partial else [name for name in results.models if name not in snapshot.pending_models]
    )
    data = {
        # Streamlit calls a component only if its data has changed, and Back may change only the component's state.
        "renderId": str(time.monotonic_ns()),
        "source": {
            "snapshot_id": snapshot.snapshot_id,
            "model": context.model_name,
            "seed": context.run.seed,
            "pool": pool.name,
            "detector": detector.label,
        },
        "chartWarning": format_page_warnings(),
        "hasOodLabels": pool.has_ood_labels,
        "setColors": [ID_COLOR, ROLE_COLORS[pool.target_set.role]],
        "detectorTitles": {label: context.format_detector(label) for label in labels},
        "defaultSecondDetector": _choose_second_detector(pool, detector).label,
        "otherModels": [
            {"model": name, "seed": results.list_seeds(name)[0]} for name in scored_names if name != context.model_name
        ],
    }
    get_component("explorer")(key="explorer", data=data | build_verdict_bar_data(context))


def _choose_second_detector(pool: Pool, detector: Detector) -> Detector:
    """Return the best detector other than `detector` or, without ground truth, the first other one."""
    candidates = rank_detectors(pool) if pool.has_ood_labels else pool.run.detectors.values()
    return next((candidate for candidate in candidates if candidate.label != detector.label), detector)


def _render_class_metrics(context: PageContext, detector: Detector) -> None:
    pool = context.pool
    metric = select_metric()
    class_metrics = analysis.class_metrics(pool, detector)
    ood_column, id_column = st.columns(2)
    with ood_column:
        _render_class_ranking(class_metrics[class_metrics["side"] == "ood"], "OOD", pool.target_set, metric)
    with id_column:
        _render_class_ranking(class_metrics[class_metrics["side"] == "id"], "ID", pool.id_set, metric)
    table = class_metrics.assign(detector=detector.label)
    render_downloadable_table(table, "classes", ood=pool.name, model=context.model_name, seed=context.run.seed)


def _render_class_ranking(classes: pd.DataFrame, role_title: str, image_set: ImageSet, metric: str) -> None:
    count_suffix = f" ({_MAX_RANKED_CLASSES} of {len(classes):,})" if len(classes) > _MAX_RANKED_CLASSES else ""
    st.subheader(f"Hardest {role_title} classes{count_suffix}", anchor=False)
    if has_labels(image_set):
        render_chart(figures.class_ranking(classes, metric, _MAX_RANKED_CLASSES), f"{role_title.lower()}-classes")
    else:
        render_notice(f'"{image_set.name}" has no labels, so it cannot be ranked by class.')


def _render_correlations(context: PageContext) -> None:
    pool = context.pool
    titles = {label: context.format_detector(label) for label in pool.run.detectors}
    transductive_titles = [titles[label] for label, detector in pool.run.detectors.items() if is_transductive(detector)]
    correlations = analysis.rank_correlations(pool).rename(index=titles, columns=titles)
    render_chart(figures.correlations(correlations, transductive_titles), "correlations")
    if transductive_titles:
        st.caption(TRANSDUCTIVE_FOOTNOTE)
