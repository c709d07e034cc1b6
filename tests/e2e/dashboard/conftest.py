"""Fixtures for the modules that define a module-scoped `study` fixture, and share one server for it."""

import pytest

from oodscope import open_study
from support.on_demand_server import serve_dashboard


@pytest.fixture(scope="module")
def server(study, browser):
    with serve_dashboard(study) as dashboard:
        yield dashboard


@pytest.fixture
def results(study):
    """Return the results of the study that `server` displays, with no verdicts."""
    results = open_study(study)
    results.verdicts.path.unlink(missing_ok=True)
    return results


@pytest.fixture
def page(shared_browser_page):
    """Yield the module's page, and then restore the state that a navigation keeps."""
    viewport = shared_browser_page.viewport_size
    yield shared_browser_page
    shared_browser_page.unroute_all()
    shared_browser_page.goto("about:blank")
    shared_browser_page.set_viewport_size(viewport)
