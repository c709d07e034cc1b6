"""Which images are in the study, and is anything wrong with them?"""

from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.pages import check, sets
from oodscope_dashboard.widgets.sections import render_sections

TITLE = "Data"
SECTIONS = [sets, check]


def render(context: PageContext) -> None:
    """Display the selected section. A study that has only training images opens on their check."""
    # A study without a file could not be opened again.
    can_replace_study = context.study_manager is not None and context.study.path is not None
    if can_replace_study and context.header_controls.button("Start another study"):
        context.switch_page("start")
    if not context.study.has_train:
        render_sections(context, [sets])
    elif context.results.list_pool_names() or context.results.missing_sets:
        render_sections(context, SECTIONS)
    else:
        render_sections(context, [check, sets])
