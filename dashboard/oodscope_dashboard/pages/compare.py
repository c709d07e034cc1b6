"""Is one detector, or one model, better than another?"""

from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.pages import detectors, models, selection
from oodscope_dashboard.widgets.sections import render_sections

TITLE = "Compare"
SECTIONS = [detectors, models, selection]


def render(context: PageContext) -> None:
    """Display the selected section. Without an OOD set, only one section applies."""
    render_sections(context, SECTIONS if context.results.list_pool_names("ood") else [selection])
