"""Plotly charts that follow the page's theme, and can be saved as SVG or PNG."""

from plotly.graph_objects import Figure

from oodscope_dashboard.components import get_component
from oodscope_dashboard.figures.style import wrap_text
from oodscope_dashboard.widgets.page_warnings import get_page_warnings

_WARNING_LINE_LENGTH = 60  # characters, in the title of a saved figure


def render_chart(figure: Figure, key: str) -> None:
    """Display `figure` at the height of its layout. `key` is the widget key, and the file name of saved images."""
    data = {"figure": figure.to_json(validate=False), "name": key, "warning": format_page_warnings()}
    get_component("chart")(key=key, data=data, height=figure.layout.height)


def format_page_warnings() -> str:
    """Return the page's warnings as the title of a saved figure."""
    return wrap_text(" ".join(get_page_warnings()), _WARNING_LINE_LENGTH)
