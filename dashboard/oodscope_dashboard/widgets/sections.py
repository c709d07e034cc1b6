"""The tabs of a page that has several sections."""

from collections.abc import Sequence
from types import ModuleType

import streamlit as st

from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.url_state import select_tab


def render_sections(context: PageContext, sections: Sequence[ModuleType]) -> None:
    """Display a tab for each of `sections`, and compute only the open one. A section has the members of a page."""
    sections_by_title = {section.TITLE: section for section in sections}
    title, container = select_tab("section", list(sections_by_title))
    section = sections_by_title[title]
    with container:
        st.caption(section.__doc__)
        section.render(context)
