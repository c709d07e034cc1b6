"""Tables and their download buttons."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import pandas as pd
import streamlit as st

from oodscope.api import TableFormat, format_p_value, render_table
from oodscope_dashboard.display_names import format_column_heading
from oodscope_dashboard.widgets.common import FILE_MONITOR_KEY, get_detector_title
from oodscope_dashboard.widgets.page_warnings import get_page_warnings

# The button label and the file suffix of each format.
_DOWNLOAD_FORMATS: dict[TableFormat, tuple[str, str]] = {
    "csv": ("CSV", "csv"),
    "markdown": ("Markdown", "md"),
    "latex": ("LaTeX", "tex"),
}


def render_dataframe(frame: pd.DataFrame, height: int | Literal["auto"] = "auto") -> None:
    """Display `frame` with readable headings, detectors' display names, and rounded floats."""
    p_value_columns = frame.columns.intersection(["p_value", "p_corrected"])
    formatted_columns = {column: frame[column].map(format_p_value) for column in p_value_columns}
    if "detector" in frame:
        formatted_columns["detector"] = frame["detector"].map(get_detector_title)
        frame = frame.drop(columns="title", errors="ignore")
    display_frame = frame.assign(**formatted_columns).rename(columns=format_column_heading)
    float_columns = display_frame.select_dtypes("float").columns
    column_config = {
        column: st.column_config.NumberColumn(format="%.1f" if column.endswith("(%)") else "%.3f")
        for column in float_columns
    }
    st.dataframe(display_frame, hide_index=True, column_config=column_config, height=height, placeholder="–")


def render_downloadable_table(frame: pd.DataFrame, file_stem: str, **page_settings: object) -> None:
    """Display `frame` with download buttons. `page_settings` become extra columns, so the file is self-contained."""
    render_dataframe(frame)
    render_table_downloads(file_stem, frame.assign(**page_settings))


def render_table_downloads(file_stem: str, content: pd.DataFrame | Callable[[TableFormat, str], str]) -> None:
    """Display a download button per format. `content` is a frame, or a function of the format and a warning."""
    build_content = partial(render_table, content) if isinstance(content, pd.DataFrame) else content
    with st.container(horizontal=True):
        for table_format, (label, suffix) in _DOWNLOAD_FORMATS.items():
            render_download_button(label, f"{file_stem}.{suffix}", partial(build_content, table_format), "tertiary")


def render_download_button(
    label: str,
    file_name: str,
    build_content: Callable[[str], str],
    button_type: Literal["secondary", "tertiary"] = "secondary",
) -> None:
    """Display a button that calls `build_content` on click, with the page's warnings and any about changed files."""
    file_monitor = st.session_state[FILE_MONITOR_KEY]
    page_warnings = get_page_warnings()

    def build_download() -> str:
        warnings = [*page_warnings, file_monitor.check_now()]
        return build_content(" ".join(warnings).strip())

    st.download_button(
        label,
        build_download,
        file_name,
        on_click="ignore",
        type=button_type,
        icon=":material/download:",
        key=f"download-{file_name}",
    )
