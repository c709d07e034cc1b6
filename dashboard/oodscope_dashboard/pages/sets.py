"""The study's image sets, and any duplicates, skipped files or format differences that could distort the results."""

from pathlib import Path
from typing import Literal

import pandas as pd
import streamlit as st

from oodscope import OodscopeError, analysis
from oodscope.api import Run, add_set, remove_set, select_evenly_spaced_indices
from oodscope_dashboard.components.gallery import render_gallery, render_set_gallery
from oodscope_dashboard.components.tiles import Tile
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.server.study_manager import StudyManager
from oodscope_dashboard.widgets.common import create_control_row, render_notice, render_result_warning
from oodscope_dashboard.widgets.directory_picker import select_set_directory
from oodscope_dashboard.widgets.tables import render_downloadable_table

TITLE = "Sets"
_ROLE_LABELS: dict[Literal["audit", "ood"], str] = {"audit": "An audit set", "ood": "A set known to be OOD"}
_SAMPLE_IMAGE_COUNT = 12
_ADDED_SET_COUNT_KEY = "_added_set_count"


def render(context: PageContext) -> None:
    """Display a sample of each set and the data check. The owner can also add and remove sets."""
    study_manager = context.study_manager
    study_path = context.study.path
    if study_manager and study_path:
        with st.container(border=True):
            _render_add_form(study_manager, study_path)
    elif study_manager:
        render_notice("This study has no file. To change its sets, change the arguments of create_study.")
    for set_name, message in context.results.missing_sets.items():
        with st.container(horizontal=True, vertical_alignment="center"):
            render_result_warning(message)
            _render_remove_popover(context, set_name)
    for index, (set_name, image_set) in enumerate(context.sets.items()):
        if set_name == "train" and not context.study.has_train:
            continue
        name_column, gallery_column = st.columns([1, 5], vertical_alignment="center")
        with name_column:
            render_notice(f"{set_name}: {len(image_set):,} images", "plain")
            if set_name in context.results.list_pool_names():
                _render_remove_popover(context, set_name)
        with gallery_column:
            sample_indices = select_evenly_spaced_indices(image_set, _SAMPLE_IMAGE_COUNT)
            render_set_gallery(context.run, set_name, sample_indices, f"sample-{index}")
    _render_data_check(context)


def _render_add_form(study_manager: StudyManager, study_path: Path) -> None:
    # The widget keys include this count, so that adding a set clears the inputs.
    added_count = st.session_state.get(_ADDED_SET_COUNT_KEY, 0)
    role = st.radio(
        "Add a set", list(_ROLE_LABELS), format_func=_ROLE_LABELS.__getitem__, horizontal=True, key="new-role"
    )
    directory = select_set_directory(study_manager, "Directory", role, f"new-set-{added_count}")
    if not directory:
        return
    with create_control_row():
        set_name = st.text_input("Name", placeholder="The directory's name", key=f"new-name-{added_count}", width=260)
        is_submitted = st.button("Add to the study", type="primary")
    if not is_submitted:
        return
    try:
        with st.spinner("Reading the images", show_time=True), study_manager.lock:
            add_set(study_path, study_manager.cache_directory, role, directory, set_name)
            study_manager.open_study(study_path)
    except OodscopeError as error:
        render_notice(str(error), "error")
    else:
        st.session_state[_ADDED_SET_COUNT_KEY] = added_count + 1
        st.rerun()


def _render_remove_popover(context: PageContext, set_name: str) -> None:
    """Display the popover that removes `set_name`, if the user is the owner and the study has a file."""
    study_manager = context.study_manager
    study_path = context.study.path
    if study_manager is None or study_path is None:
        return
    with st.popover("Remove", type="tertiary", key=f"remove-{set_name}"):
        st.caption("This removes the set from the study. Its files and their verdicts are kept.")
        if st.button("Remove this set", key=f"confirm-{set_name}"):
            with study_manager.lock:
                remove_set(study_path, set_name)
                study_manager.open_study(study_path)
            st.rerun()


def _render_data_check(context: PageContext) -> None:
    data_check = analysis.data_check(context.results)
    st.subheader("Data check", anchor=False)
    for finding in data_check.findings:
        render_result_warning(finding)
    if not data_check.findings:
        render_notice("No duplicates across sets, no skipped files, and no difference in size, colour or format.")
    render_downloadable_table(data_check.sets, "sets")
    if len(data_check.duplicates):
        _render_duplicate_pairs(context.run, data_check.duplicates)
    if len(data_check.skipped):
        render_downloadable_table(data_check.skipped, "skipped")


def _render_duplicate_pairs(run: Run, duplicates: pd.DataFrame) -> None:
    def build_tile(tile_index: int) -> Tile:
        pair_index, is_second = divmod(tile_index, 2)
        pair = duplicates.iloc[pair_index]
        column_prefix = "twin_" if is_second else ""
        caption = "exact" if pair["exact"] else "near"
        return Tile(pair[f"{column_prefix}set"], int(pair[f"{column_prefix}position"]), caption)

    render_notice("Each duplicate, followed by the image that it matches:", "plain")
    render_gallery(run, build_tile, range(2 * len(duplicates)), "duplicates", per_page=14)
