"""The layout that every page shares: navigation, banners, the selection of model, seed and pool, and errors."""

import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import streamlit as st

from oodscope import OodscopeError, Results
from oodscope.api import can_estimate_results, format_count
from oodscope_dashboard.components import get_component
from oodscope_dashboard.display_names import build_detector_titles
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.pages import (
    audit,
    compare,
    curves,
    data,
    explorer,
    neighbors,
    overview,
    progress,
    review,
    start,
    try_image,
    verdicts,
)
from oodscope_dashboard.server.auth import AccessTokens
from oodscope_dashboard.server.links import DashboardLinks, build_qr_code_url
from oodscope_dashboard.server.study_manager import BackgroundJob, PendingModelError, StudyManager, StudySnapshot
from oodscope_dashboard.widgets.common import (
    DETECTOR_TITLES_KEY,
    FILE_MONITOR_KEY,
    render_notice,
    render_result_warning,
    run_with_progress,
)
from oodscope_dashboard.widgets.history import restore_query_parameters
from oodscope_dashboard.widgets.page_warnings import reset_page_warnings
from oodscope_dashboard.widgets.url_state import (
    InvalidQueryParameterError,
    render_toggle,
    select_option,
    validate_option,
)

logger = logging.getLogger(__name__)

# A view is a module with a `TITLE`, a docstring that is displayed under the title, and `render(context)`.
VIEWS = [overview, explorer, curves, neighbors, compare, audit, review, verdicts, data, try_image]
UNLISTED_VIEWS = [start]
# The menu of a study without OOD sets. The views of estimates follow it.
_AUDIT_VIEWS = [audit, review, verdicts, explorer, data, try_image]
_ESTIMATE_VIEWS = [overview, explorer, curves, compare]
# These views cover every audit set, or use no pool at all.
_VIEWS_WITHOUT_POOL = (audit, review, verdicts, data)
# These views need the viewport's full height, so they have a compact header, with the warnings in a popover.
_FULL_HEIGHT_VIEWS = (explorer, review)
_STYLESHEET_PATH = Path(__file__).with_name("app.css")
_CURRENT_VIEW_KEY = "_view"
_OPTION_CHARACTER_WIDTH_PIXELS = 7
_SELECT_BOX_PADDING_PIXELS = 60

# How long to wait before showing the progress page. A fully cached study opens within this time.
FIRST_SNAPSHOT_TIMEOUT_SECONDS = 1
# How long to wait for the check for changed files: on opening a page, and on each rerun of that page.
PAGE_OPEN_CHECK_TIMEOUT_SECONDS = 2
RERUN_CHECK_TIMEOUT_SECONDS = 0.05


def get_url_path(view: ModuleType) -> str:
    """Return the URL path of `view`, which is its module name with hyphens."""
    return view.__name__.rpartition(".")[2].replace("_", "-")


def render_app(study_manager: StudyManager, access: AccessTokens, links: DashboardLinks) -> None:
    """Render the page that the URL selects. Streamlit calls this for every script run."""
    st.set_page_config(page_icon="🔭", layout="wide")
    st.html(_STYLESHEET_PATH)
    is_computing = study_manager.background_job is not None and study_manager.current_snapshot is None
    # This comes first, since it preloads the other components' modules.
    get_component("frame")(key="frame", data={"isComputing": is_computing})
    restore_query_parameters()
    reset_page_warnings()
    is_owner = access.is_owner(st.context.cookies)
    # Pages can change the study only through the manager, so guests' pages do not get it.
    owner_manager = study_manager if is_owner else None
    partial_snapshot = progress.get_selected_partial_snapshot(study_manager)
    job = study_manager.background_job
    if job and study_manager.current_snapshot is None and not partial_snapshot:
        job.finished.wait(FIRST_SNAPSHOT_TIMEOUT_SECONDS)
    # The job's thread changes both of these, so they are read once, and the whole page shows one snapshot.
    is_job_finished = job is not None and job.finished.is_set()
    snapshot = study_manager.current_snapshot
    view, pages = _render_navigation(None if partial_snapshot else snapshot)
    try:
        if job is None or view is start:
            _render_start_page(study_manager, job, is_owner, pages["home"] if view is start else None)
        elif partial_snapshot:
            view = explorer if view is explorer else review
            warning = _check_for_changes(partial_snapshot, view)
            with st.container(key="changed-files"):
                progress.render_partial_ranking_banner(study_manager, partial_snapshot, warning)
            view.render(_render_header(view, partial_snapshot, owner_manager, pages))
        elif snapshot is None:
            progress.render(study_manager, job, is_owner)
        else:
            warning = f"{_check_for_changes(snapshot, view)} {job.stop_reason or ''}".strip()
            with st.container(key="changed-files"):
                if not is_job_finished and job.results is not snapshot.results:
                    progress.render_progress_banner(job, is_owner)
                elif warning:
                    progress.render_reload_prompt(study_manager, warning, "Reload the study", is_owner)
                    if job.stop_reason:
                        progress.rerun_when_job_is_replaced(study_manager, job)
            context = _render_header(view, snapshot, owner_manager, pages)
            if is_owner and links.guest_urls:
                with context.header_controls:
                    _render_share_popover(links.list_guest_urls(st.context.url))
            if view is not data:  # That page displays its own findings about the sets.
                _render_result_warnings(context, view)
            view.render(context)
    except InvalidQueryParameterError as error:
        render_notice(str(error), "error")
        st.button("Remove this parameter from the URL", on_click=_remove_query_parameter, args=(error.key,))
    except PendingModelError as error:
        progress.render_pending_model(study_manager, error.model_name, is_owner)
    except OodscopeError as error:
        render_notice(str(error), "error")
    except Exception:
        logger.exception(f'The page "{view.TITLE}" failed.')
        render_notice("This page failed. The terminal has the details.", "error")


def build_menu(results: Results) -> list[ModuleType]:
    """Return the views that apply to `results`. The first view is the home page."""
    hidden_views: list[ModuleType] = []
    if not results.list_pool_names("audit"):
        hidden_views += [audit, review, verdicts]
    if not results.list_pool_names():
        hidden_views += [explorer, try_image]
    if not any(model.has_network for model in results.models.values()):
        hidden_views.append(try_image)
    if results.list_pool_names("ood"):
        return [view for view in VIEWS if view not in hidden_views]
    views = [view for view in _AUDIT_VIEWS if view not in hidden_views]
    if can_estimate_results(results):
        views += [view for view in _ESTIMATE_VIEWS if view not in views]
    return views


def _render_navigation(snapshot: StudySnapshot | None) -> tuple[ModuleType, dict[str, st.Page]]:
    """Display the menu, and return the selected view and every page by URL path. Hidden pages keep their URLs."""
    home_view, *listed_views = build_menu(snapshot.results) if snapshot else [overview]
    unlisted_views = [view for view in (*VIEWS, *UNLISTED_VIEWS) if view not in listed_views]
    views_by_path = {get_url_path(view): view for view in (*listed_views, *unlisted_views)}
    pages = {
        "home": st.Page(lambda: None, title=home_view.TITLE if snapshot else "oodscope", default=True, url_path="home")
    }
    for path, view in views_by_path.items():
        visibility: Literal["visible", "hidden"] = "visible" if view in listed_views else "hidden"
        pages[path] = st.Page(lambda: None, title=view.TITLE, url_path=path, visibility=visibility)
    selected_page = st.navigation(list(pages.values()), position="top" if snapshot else "hidden")
    return views_by_path.get(selected_page.url_path, home_view), pages


def _render_start_page(
    study_manager: StudyManager, job: BackgroundJob | None, is_owner: bool, home_page: st.Page | None
) -> None:
    """Display the start page. After it has opened a study, go to `home_page`, or stay at this URL if that is None."""
    if not start.render(study_manager, job, is_owner):
        return
    if home_page:
        # The model, pool and detectors that were selected belong to the previous study.
        st.session_state.clear()
        st.switch_page(home_page)
    st.rerun()


def _render_header(
    view: ModuleType, snapshot: StudySnapshot, owner_manager: StudyManager | None, pages: dict[str, st.Page]
) -> PageContext:
    """Display the title of `view` and the model, seed and pool selectors, and return the selection."""
    results = snapshot.results
    st.session_state[DETECTOR_TITLES_KEY] = build_detector_titles(results.study)
    with st.container(horizontal=True, key=f"header-{get_url_path(view)}"):
        with st.container(key="compact-title" if view in _FULL_HEIGHT_VIEWS else "title"):
            st.header(view.TITLE, anchor=False)
            st.caption(view.__doc__)
        controls = st.container(horizontal=True, vertical_alignment="bottom", width="content", key="controls")
    with controls:
        model_name = _select_name("Model", list(results.models), "model")
        seeds = [str(seed) for seed in results.list_seeds(model_name)]
        shows_estimate = _select_estimate(view, snapshot)
        seed = int(_select_name("Seed", seeds, "seed", min_width=90, disabled=shows_estimate))
        ignores_pool = shows_estimate or view in _VIEWS_WITHOUT_POOL
        pool_name = _select_name("Pool: ID images and", results.list_pool_names(), "pool", disabled=ignores_pool)
    snapshot.require_models([model_name])
    if shows_estimate:
        snapshot = _compute_estimate(snapshot, model_name)
        results = snapshot.results
        seed = results.list_seeds()[0]
        (pool_name,) = results.list_pool_names()
    run = results.model_run(model_name, seed)
    context = PageContext(snapshot, run, pool_name or None, owner_manager, controls, pages)
    min_recall = context.pool.min_recall if pool_name else None
    if min_recall is not None:
        st.caption(
            f"Neighbours may be approximate: an index is used where its sampled recall@10 reaches {min_recall:.1%}. "
            'For exact neighbours, put `search = "exact"` at the top of the study file.'
        )
    return context


def _select_estimate(view: ModuleType, snapshot: StudySnapshot) -> bool:
    """Return whether `view` shows a derived OOD set. The Explorer has a toggle, since it also shows audit sets."""
    results = snapshot.results
    if snapshot.is_partial or results.list_pool_names("ood"):
        return False
    if view is explorer and results.list_pool_names():
        return can_estimate_results(results) and render_toggle("Estimated errors", "estimate", False)
    return view in (overview, explorer, curves)


def _compute_estimate(snapshot: StudySnapshot, model_name: str) -> StudySnapshot:
    """Return the estimate of `snapshot` for `model_name` with its scores computed, and display its warning."""
    estimate = snapshot.get_estimate(model_name)
    render_result_warning(estimate.estimate_warning)
    plan = estimate.results.plan(pages=False)
    if plan.jobs:
        run_with_progress(plan.run, "Scoring the stand-in OOD set")
    return estimate


def _select_name(label: str, options: Sequence[str], key: str, min_width: int = 150, **settings: Any) -> str:
    """Display a select box if there are several `options`. Return the selected one, or "" if there are none."""
    if len(options) > 1:
        # The box fits its longest option, since truncated names may be indistinguishable.
        required_width = _SELECT_BOX_PADDING_PIXELS + _OPTION_CHARACTER_WIDTH_PIXELS * max(
            len(name) for name in options
        )
        return select_option(label, key, options, width=max(min_width, required_width), **settings)
    validate_option(key, options)
    return next(iter(options), "")


def _render_result_warnings(context: PageContext, view: ModuleType) -> None:
    """Display the study's warnings under the title or, in a compact header, in a popover."""
    warnings = context.results.list_warnings()
    if not warnings:
        return
    label = format_count(len(warnings), "warning")
    is_compact = view in _FULL_HEIGHT_VIEWS
    container = context.header_controls.popover(label, icon=":material/warning:") if is_compact else st.container()
    with container:
        for warning in warnings:
            render_result_warning(warning)


def _render_share_popover(guest_urls: list[str]) -> None:
    with st.popover("Share"):
        url = st.selectbox("Address", guest_urls) if len(guest_urls) > 1 else guest_urls[0]
        st.html(f'<img width="320" alt="The link for guests, as a QR code" src="{build_qr_code_url(url)}">')
        st.code(url, language=None, wrap_lines=True)


def _check_for_changes(snapshot: StudySnapshot, view: ModuleType) -> str:
    """Return the warning about changed input files, and make the file monitor available to download buttons."""
    is_opening = st.session_state.get(_CURRENT_VIEW_KEY) != view.TITLE
    st.session_state[_CURRENT_VIEW_KEY] = view.TITLE
    st.session_state[FILE_MONITOR_KEY] = snapshot.file_monitor
    timeout_seconds = PAGE_OPEN_CHECK_TIMEOUT_SECONDS if is_opening else RERUN_CHECK_TIMEOUT_SECONDS
    return snapshot.file_monitor.check_with_timeout(timeout_seconds)


def _remove_query_parameter(key: str) -> None:
    st.query_params.pop(key, None)
