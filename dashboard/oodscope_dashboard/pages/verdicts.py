"""The verdicts from your review. Export them, sort the images by them, or add the images to the training set."""

from functools import partial
from pathlib import Path

import streamlit as st

from oodscope import OodscopeError
from oodscope.api import (
    AuditResult,
    TableFormat,
    build_export_table,
    build_review_table,
    compute_detector_agreement,
    count_pending_changes,
    count_verdicts,
    describe_review_status,
    describe_sort_result,
    find_unused_directory,
    format_count,
    render_table,
)
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.report import render_report
from oodscope_dashboard.server.study_manager import StudyManager
from oodscope_dashboard.widgets.common import create_control_row, render_notice, run_with_progress
from oodscope_dashboard.widgets.flag_settings import select_flag_settings
from oodscope_dashboard.widgets.tables import render_dataframe, render_download_button, render_table_downloads

TITLE = "Verdicts"


def render(context: PageContext) -> None:
    """Display the verdict counts and downloads. The owner can also sort images and add them to the training set."""
    with context.header_controls:
        audit = select_flag_settings(context)
    summary_column, action_column = st.columns(2, gap="large")
    with summary_column:
        _render_summary(context, audit)
    with action_column:
        if context.study_manager:
            _render_sort_form(context)
            _render_refit_button(context, context.study_manager)
        sentences = context.results.what_changed()
        if sentences:
            st.subheader("What adding images changed", anchor=False)
            for sentence in sentences:
                render_notice(sentence, "plain")


def _render_summary(context: PageContext, audit: AuditResult) -> None:
    results = context.results

    # The downloads read the verdicts on click, since more may have been saved after this page was rendered.
    def export_audit(warning: str) -> str:
        return render_table(build_export_table(results, audit), "csv", warning)

    def export_agreement(table_format: TableFormat, warning: str) -> str:
        latest_agreement = compute_detector_agreement(audit, build_review_table(results, audit))
        table = latest_agreement.assign(model=context.model_name, seed=context.run.seed)
        return render_table(table, table_format, warning)

    review_table = build_review_table(results, audit)
    st.subheader("Review progress", anchor=False)
    render_notice(describe_review_status(review_table), "plain")
    verdict_counts = count_verdicts(review_table)
    if len(verdict_counts):
        render_dataframe(verdict_counts)
    render_download_button("Every image, with its flag and verdict (CSV)", "audit.csv", export_audit)
    if context.study_manager:
        export_report = partial(render_report, results, audit=audit)
        render_download_button("The report, with images (HTML)", "report.html", export_report)
    agreement = compute_detector_agreement(audit, review_table)
    if len(agreement):
        with st.expander("Which detector agrees best with the verdicts?"):
            st.caption("Only reviewed images count, and they are mostly those that one detector ranked highest.")
            render_dataframe(agreement, height=220)
            render_table_downloads("agreement", export_agreement)


def _render_sort_form(context: PageContext) -> None:
    st.subheader("Sort into directories", anchor=False)
    st.caption("Copies each reviewed image into a directory for its verdict and class. The originals are unchanged.")
    study = context.study
    default_directory = find_unused_directory(study.directory / f"{study.name}-sorted")
    with st.form("sort", border=False), create_control_row():
        entered_path = st.text_input("Output directory", placeholder=str(default_directory), key="sort-output").strip()
        is_submitted = st.form_submit_button("Copy the images")
    if not is_submitted:
        return
    output_directory = study.directory / Path(entered_path).expanduser() if entered_path else default_directory
    try:
        sort_result = run_with_progress(partial(context.results.sort, output_directory), "Copying")
    except OodscopeError as error:
        render_notice(str(error), "error")
    else:
        render_notice(describe_sort_result(sort_result, output_directory))


def _render_refit_button(context: PageContext, study_manager: StudyManager) -> None:
    st.subheader("Add to training", anchor=False)
    pending_counts = count_pending_changes(context.results)
    if not pending_counts:
        st.caption("To add an image to the training set, first give it a class on the Review page with the L key.")
        return
    st.caption("Copies of the images are added to `train`, and every model is refitted. Your files are unchanged.")
    changes = ", ".join(f"{change} {format_count(count, 'image')}" for change, count in pending_counts.items())
    if not st.button(f"{changes.capitalize()} and refit", key="refit"):
        return
    try:
        with study_manager.lock:
            context.results.add_to_training()
            study_manager.open_study(context.study.source)
    except OodscopeError as error:
        render_notice(str(error), "error")
    else:
        st.rerun()
