"""The pages of a study that has no OOD set."""

import pytest

from oodscope import open_study
from oodscope_dashboard import app
from support.headless_dashboard import HeadlessSession
from support.headless_pages import click_button, download_csv, get_html_text
from support.selection_studies import write_features_study

pytestmark = pytest.mark.slow
ESTIMATE_WARNING = "These are estimates without an OOD set"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return open_study(write_features_study(tmp_path_factory.mktemp("estimates")))


def test_menu_keeps_audit_as_home_and_adds_the_estimates(results):
    titles = [view.TITLE for view in app.build_menu(results)]
    assert titles[0] == "Audit"
    assert {"Overview", "ROC and PR", "Compare"} < set(titles)


@pytest.mark.parametrize("url", ["overview", "curves", "explorer?estimate=true"])
def test_page_labels_the_held_out_classes_as_an_estimate(results, url):
    session = HeadlessSession(results).open_url(url)
    assert session.get_notices("error") == []
    assert ESTIMATE_WARNING in session.get_notices("warning")[0]
    if url == "overview":
        assert ESTIMATE_WARNING in download_csv(session, "metrics.csv")["warning"][0]
    if url.startswith("explorer"):
        assert session.component_data["explorer"]["hasOodLabels"]


def test_explorer_shows_the_audit_set_by_default(results):
    session = HeadlessSession(results).open_url("explorer")
    assert session.component_data["explorer"]["source"]["pool"] == "incoming"
    assert session.get_notices("warning") == []


def test_audit_page_states_the_expected_recall(results):
    assert "expect to catch about" in get_html_text(HeadlessSession(results).open_url("audit"))


def test_compare_page_ranks_the_detectors_on_request(results):
    session = click_button(HeadlessSession(results).open_url("compare"), "Rank the detectors")
    assert session.get_notices("error") == []
    assert list(download_csv(session, "selection.csv")["auroc"]) == pytest.approx(list(results.select()["auroc"]))
