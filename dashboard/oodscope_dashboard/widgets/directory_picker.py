"""A picker for a directory on the server. It requires the `StudyManager`, which guests' pages do not receive."""

from pathlib import Path
from typing import Literal

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from oodscope import OodscopeError
from oodscope.api import SetPreview, format_count, preview_set
from oodscope_dashboard.server.study_manager import StudyManager
from oodscope_dashboard.widgets.common import create_control_row, render_image_grid, render_notice

_MAX_LISTED_CLASSES = 12
_THUMBNAIL_WIDTH_PIXELS = 84
_BROWSED_DIRECTORY_KEY = "_browsed_directory"


def select_set_directory(
    study_manager: StudyManager,
    label: str,
    role: Literal["train", "audit", "ood"],
    key: str,
    preview_container: DeltaGenerator | None = None,
) -> str | None:
    """Display a path input with a "Browse" button, and the images at that path, by default below the input.

    Returns:
        The path, or "" if the input is empty, or None if the path is invalid for a set with `role`.
    """
    state = st.session_state
    # The dialog cannot assign to the input directly, since the input has already been rendered by then.
    dialog_result_key = f"_{key}-dialog-result"
    if dialog_result_key in state:
        state[key] = state.pop(dialog_result_key)
    with create_control_row():
        text = st.text_input(label, placeholder="Directory path", key=key)
        path = text.strip().strip("\"'")  # A file manager's "Copy as path" adds quotes.
        if st.button("Browse", key=f"{key}-browse"):
            state[_BROWSED_DIRECTORY_KEY] = Path.cwd()
            _render_browse_dialog(dialog_result_key)
        if not path:
            return ""
        # Like any other input, the button causes a rerun, which lists the directory again.
        st.button("Scan again", key=f"{key}-scan")

    preview_key = f"_{key}-preview"
    try:
        with st.spinner("Scanning the directory", show_time=True):
            preview = preview_set(path, role, study_manager.cache_directory, state.get(preview_key))
    except OodscopeError as error:
        render_notice(str(error), "error")
        return None
    state[preview_key] = preview
    with preview_container or st.container():
        _render_preview(preview)
    return path


def _render_preview(preview: SetPreview) -> None:
    class_texts = [f"{name} ({count:,})" for name, count in preview.class_counts.items()]
    class_summary = ": " + ", ".join(class_texts[:_MAX_LISTED_CLASSES]) if class_texts else ", without class labels"
    if len(class_texts) > _MAX_LISTED_CLASSES:
        class_summary += f" and {len(class_texts) - _MAX_LISTED_CLASSES:,} more"
    render_notice(f"{format_count(preview.image_count, 'image')}{class_summary}.", "plain")
    for warning in preview.warnings:
        render_notice(warning, "warning")
    thumbnails = [([url], "") for url in preview.thumbnail_urls]
    render_image_grid(thumbnails, _THUMBNAIL_WIDTH_PIXELS)


@st.dialog("Choose a directory")
def _render_browse_dialog(result_key: str) -> None:
    """Let the user navigate the server's directories, and store the selected path in the session's `result_key`."""
    state = st.session_state
    directory: Path = state[_BROWSED_DIRECTORY_KEY]
    try:
        names = sorted(path.name for path in directory.iterdir() if not path.name.startswith(".") and path.is_dir())
    except OSError as error:
        names = []
        render_notice(f"This directory cannot be listed: {error.strerror}.", "error")
    render_notice(str(directory), "plain")
    selectbox_key = f"_subdirectory-{directory}"

    def open_subdirectory() -> None:
        state[_BROWSED_DIRECTORY_KEY] = directory / (state.pop(selectbox_key) or "")

    def open_parent() -> None:
        state[_BROWSED_DIRECTORY_KEY] = directory.parent

    st.selectbox(
        "Subdirectory",
        names,
        index=None,
        placeholder=f"{len(names):,} {'subdirectory' if len(names) == 1 else 'subdirectories'}",
        key=selectbox_key,
        on_change=open_subdirectory,
        disabled=not names,
    )
    with st.container(horizontal=True):
        st.button("Up", on_click=open_parent, disabled=directory == directory.parent)
        if st.button("Choose this directory", type="primary"):
            is_in_working_directory = Path.cwd() in directory.parents
            state[result_key] = str(directory.relative_to(Path.cwd()) if is_in_working_directory else directory)
            st.rerun()
