"""The progress of the background job: a full page until the first snapshot exists, and a banner afterwards."""

from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import streamlit as st

from oodscope import OodscopeError, analysis
from oodscope.api import ProgressBar
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.server.study_manager import BackgroundJob, StudyManager, StudySnapshot
from oodscope_dashboard.widgets.common import render_notice

_PARTIAL_SNAPSHOT_ID_KEY = "_partial_snapshot_id"
_REFRESH_INTERVAL_SECONDS = 1


def render(study_manager: StudyManager, job: BackgroundJob, is_owner: bool) -> None:
    """Display the progress of `job`, or the reason why it stopped."""
    st.header("Computing the study", anchor=False)
    st.caption("The pages open automatically when it is done. Results are cached, so the next start takes seconds.")
    if not job.stop_reason:
        _render_live_progress(study_manager, job, is_owner)
        return
    render_reload_prompt(study_manager, job.stop_reason, "Resume", is_owner)
    rerun_when_job_is_replaced(study_manager, job)
    study_path = study_manager.study_path
    if is_owner and study_path and study_path.parent == Path.cwd():
        st.button("Choose other directories", on_click=_close_stopped_study, args=(study_manager, job))


def _close_stopped_study(study_manager: StudyManager, job: BackgroundJob) -> None:
    """Return to the start page, unless another tab has already resumed `job`."""
    with study_manager.lock:
        if study_manager.background_job is job:
            study_manager.close_study()


@st.fragment(run_every=_REFRESH_INTERVAL_SECONDS)
def rerun_when_job_is_replaced(study_manager: StudyManager, job: BackgroundJob | None) -> None:
    """Rerun the page once another tab has started, resumed or closed a study, so that `job` is no longer current."""
    if study_manager.background_job is not job:
        st.rerun()


@st.fragment(run_every=_REFRESH_INTERVAL_SECONDS)
def render_progress_banner(job: BackgroundJob, is_owner: bool) -> None:
    """Display the current step of `job` above a page that still shows the previous snapshot."""
    with st.container(horizontal=True, vertical_alignment="center"):
        bars = list(job.progress.bars)
        step_suffix = f" {bars[0].label}" if bars else ""
        render_notice(f"Reloading the study. Until it is done, the pages show the previous version.{step_suffix}")
        _render_cancel_button(job, is_owner)


def render_pending_model(study_manager: StudyManager, model_name: str, is_owner: bool) -> None:
    """Display the progress of the background job, in place of a page that needs the model `model_name`."""
    render_notice(f'This page opens once the model "{model_name}" is computed.')
    job = study_manager.background_job
    if job and not job.stop_reason:  # Otherwise the banner above the page gives the reason.
        _render_model_progress(study_manager, job, model_name, is_owner)


@st.fragment(run_every=_REFRESH_INTERVAL_SECONDS)
def _render_model_progress(study_manager: StudyManager, job: BackgroundJob, model_name: str, is_owner: bool) -> None:
    snapshot = study_manager.current_snapshot
    is_pending = snapshot is not None and model_name in snapshot.pending_models
    if not is_pending or job.stop_reason or job is not study_manager.background_job:
        st.rerun()
    if is_owner:
        st.button("Cancel", on_click=job.progress.cancel, disabled=job.progress.is_cancelled, key="cancel-model")
    _render_job_progress(job)


def get_selected_partial_snapshot(study_manager: StudyManager) -> StudySnapshot | None:
    """Return the partial snapshot that this browser tab has opened, or None if it has opened none."""
    selected_id = st.session_state.get(_PARTIAL_SNAPSHOT_ID_KEY)
    return next((snapshot for snapshot in study_manager.partial_snapshots if snapshot.snapshot_id == selected_id), None)


@st.fragment(run_every=_REFRESH_INTERVAL_SECONDS)
def render_partial_ranking_banner(study_manager: StudyManager, displayed_snapshot: StudySnapshot, warning: str) -> None:
    """Display `warning`, and a button for any newer ranking. Switching automatically would move images mid-review."""
    with st.container(horizontal=True, vertical_alignment="center"):
        render_notice(warning, "warning")
        job = study_manager.background_job
        partial_snapshots = study_manager.partial_snapshots
        if study_manager.current_snapshot:
            _render_snapshot_button("Open the full ranking", None)
        elif job and job.stop_reason:
            _render_snapshot_button("The job has stopped: see why", None)
        elif partial_snapshots and partial_snapshots[-1] is not displayed_snapshot:
            _render_snapshot_button("Rank more images", partial_snapshots[-1])


def render_reload_prompt(study_manager: StudyManager, reason: str, button_label: str, is_owner: bool) -> None:
    """Display `reason` as a warning. The owner also gets a button that reloads the study."""
    with st.container(horizontal=True, vertical_alignment="center"):
        render_notice(reason, "warning")
        if is_owner:
            st.button(button_label, on_click=study_manager.reload, key="reload")


@st.fragment(run_every=_REFRESH_INTERVAL_SECONDS)
def _render_live_progress(study_manager: StudyManager, job: BackgroundJob, is_owner: bool) -> None:
    with st.container(horizontal=True):
        _render_cancel_button(job, is_owner)
        if study_manager.partial_snapshots:
            _render_snapshot_button("Review the first ranked images", study_manager.partial_snapshots[-1])
    _render_job_progress(job)


def _render_job_progress(job: BackgroundJob) -> None:
    """Display the progress bars of `job`, and the loss curves while it trains."""
    bars = list(job.progress.bars) or [ProgressBar("Loading", 1, None)]
    with st.container(height=200, border=False):
        for bar in bars:
            render_notice(_format_progress_label(bar), "plain")
            st.progress(bar.fraction)
    if not job.results or not any(bar.label.startswith("Training ") for bar in bars):
        return
    with suppress(OodscopeError):  # The final weights may replace a checkpoint while it is being read.
        history = analysis.training_curves(job.results)
        if len(history):
            render_chart(figures.training_curves(history), "training-loss")


def _format_progress_label(bar: ProgressBar) -> str:
    seconds_left = bar.seconds_left
    if seconds_left is None:
        return bar.label
    return f"{bar.label}: about {timedelta(seconds=round(seconds_left))} left"


def _render_snapshot_button(label: str, partial_snapshot: StudySnapshot | None) -> None:
    """Display a button that opens `partial_snapshot` in this tab, or leaves the partial ranking if it is None."""
    if st.button(label, type="primary", key="switch-snapshot"):
        st.session_state[_PARTIAL_SNAPSHOT_ID_KEY] = partial_snapshot.snapshot_id if partial_snapshot else None
        st.rerun()


def _render_cancel_button(job: BackgroundJob, is_owner: bool) -> None:
    """Display the owner's "Cancel" button while `job` runs. Once it has finished, rerun the entire page."""
    if job.finished.is_set():
        st.rerun()
    if is_owner:
        st.button("Cancel", on_click=job.progress.cancel, disabled=job.progress.is_cancelled, key="cancel")
