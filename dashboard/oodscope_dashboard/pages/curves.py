"""What does each detector gain, and what does it cost, at every threshold?"""

from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.pages import risk_coverage, roc_curves
from oodscope_dashboard.widgets.sections import render_sections

TITLE = "ROC and PR"
SECTIONS = [roc_curves, risk_coverage]


def render(context: PageContext) -> None:
    """Display the selected section."""
    render_sections(context, SECTIONS)
