"""The page that creates a study from directories, or opens an existing one. It is displayed while no study is open."""

import re
from pathlib import Path

import streamlit as st

from oodscope import InvalidInputError, OodscopeError
from oodscope.api import find_data_only_studies, find_unused_study_name, write_study
from oodscope_dashboard.pages.progress import rerun_when_job_is_replaced
from oodscope_dashboard.server.study_manager import BackgroundJob, StudyManager
from oodscope_dashboard.widgets.common import create_control_row, render_notice
from oodscope_dashboard.widgets.directory_picker import select_set_directory

TITLE = "Start"
_STUDY_NAME_PATTERN = re.compile(r"\w[\w -]{0,99}")
_INTRODUCTION = (
    "oodscope finds out-of-distribution (OOD) images: those that do not belong with your training images. "
    "It flags them for review, and tells you whether they are outliers, a novel class or a change in appearance."
)


def render(study_manager: StudyManager, job: BackgroundJob | None, is_owner: bool) -> bool:
    """Display the form that starts a study in place of that of `job`, and return whether it was submitted."""
    st.header("Start a study", anchor=False)
    render_notice(_INTRODUCTION, "answer")
    if not is_owner:
        render_notice("Only the owner can start a study.")
        rerun_when_job_is_replaced(study_manager, job)
        return False
    study_path = _select_existing_study()
    if study_path:
        _open_study(study_manager, job, study_path)
        return True
    return _render_new_study_form(study_manager, job)


def _select_existing_study() -> Path | None:
    """Display the study files of the working directory, and return one if the user asked to open it."""
    study_paths = find_data_only_studies(Path.cwd())
    if not study_paths:
        return None
    with create_control_row():
        study_path = st.selectbox("Existing study", study_paths, format_func=lambda path: path.name, width=300)
        return study_path if st.button("Open the study") else None


def _render_new_study_form(study_manager: StudyManager, job: BackgroundJob | None) -> bool:
    # The previews come last, so that they push neither the button nor an error out of the viewport.
    train_column, audit_column = st.columns(2)
    submit_row = create_control_row()
    message_slot = st.container()
    train_preview, audit_preview = st.columns(2)
    with train_column:
        label = "Training images, optionally in one subdirectory per class"
        train_directory = select_set_directory(study_manager, label, "train", "train-directory", train_preview)
    with audit_column:
        label = "Images to audit (optional)"
        audit_directory = select_set_directory(study_manager, label, "audit", "audit-directory", audit_preview)
    with submit_row:
        default_name = find_unused_study_name(Path.cwd())
        entered_name = st.text_input("Name of the study", placeholder=default_name, key="name", width=260).strip()
        is_clicked = st.button("Start", type="primary", disabled=not train_directory or audit_directory is None)

    with message_slot:
        # A directory may have become invalid since the button was enabled.
        if is_clicked and train_directory and audit_directory is not None:
            try:
                _create_study(study_manager, job, entered_name or default_name, train_directory, audit_directory)
            except OodscopeError as error:
                render_notice(str(error), "error")
            else:
                return True
        render_notice(
            f"The study file is written to {Path.cwd()}. Your images are never moved, changed or deleted. "
            "The first study downloads a pretrained network (120 MB).",
            "plain",
        )
    return False


def _create_study(
    study_manager: StudyManager, job: BackgroundJob | None, name: str, train_directory: str, audit_directory: str
) -> None:
    """Write and open the study `name` in the working directory, unless another tab has already replaced `job`."""
    stem = name.removesuffix(".toml")
    if not _STUDY_NAME_PATTERN.fullmatch(stem):
        raise InvalidInputError(f'The study name "{name}" is invalid. Use up to 100 letters, digits, spaces, - and _.')
    study_path = Path.cwd() / f"{stem}.toml"
    # The syntax is NAME=PATH. An empty name selects the default, and lets the path contain "=".
    audit_sets = [f"={audit_directory}"] if audit_directory else []
    with study_manager.lock:
        if study_manager.background_job is job:
            write_study(study_path, train_directory, audit=audit_sets)
            _open_study(study_manager, job, study_path)


def _open_study(study_manager: StudyManager, job: BackgroundJob | None, study_path: Path) -> None:
    """Close the study of `job` and open `study_path`, unless another tab has already replaced `job`."""
    with study_manager.lock:
        if study_manager.background_job is job:
            study_manager.close_study()
            study_manager.open_study(study_path)
