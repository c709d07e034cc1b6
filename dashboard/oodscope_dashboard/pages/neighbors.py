"""How far can an image's nearest neighbours be trusted?"""

from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.pages import k_sensitivity, purity, rare_ood
from oodscope_dashboard.widgets.sections import render_sections

TITLE = "K sensitivity and neighbour purity"
SECTIONS = [k_sensitivity, purity, rare_ood]


def render(context: PageContext) -> None:
    """Display the selected section."""
    render_sections(context, SECTIONS)
