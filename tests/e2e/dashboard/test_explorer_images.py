"""The Explorer on a study of image files: verdicts, guests, the image panel and the layout."""

import shutil
from importlib.resources import files

import pytest
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import locate_component, visit_page
from benchmarks.support.explorer_driver import locate_bar, locate_outcome, wait_for_explorer
from support.on_demand_server import serve_dashboard
from support.page_helpers import locate_button, open_page, submit_input, wait_until_saved

FIND_ILLEGIBLE_TEXT_SCRIPT = files("support").joinpath("find_illegible_text.js").read_text("utf-8")
AUDIT_PATH = "explorer?pool=incoming&detector=knn-distance"
IMAGE_SIDE_PIXELS = 24
PHONE_WIDTH_PIXELS = 390


@pytest.fixture(scope="module")
def study(trained_study, tmp_path_factory):
    return shutil.copytree(trained_study.parent, tmp_path_factory.mktemp("explorer") / "study") / trained_study.name


@pytest.fixture(scope="module")
def server(study):
    # A proxy's host name makes the server print a link for guests, while it listens only on the loopback interface.
    with serve_dashboard(study, "--allow-host", "localhost") as server:
        yield server


def open_explorer(page, server, path):
    visit_page(page, server, path)
    wait_for_explorer(page)


def read_verdicts(results):
    reviewed = results.audit().query("verdict != ''")
    return {row.image: (row.verdict, row.note) for row in reviewed.itertuples()}


def test_selection_verdict_keeps_existing_verdicts_until_confirmed_and_can_be_undone(page, server, results):
    pool = results.pool("incoming")
    id_scores, audit_scores = pool.split(pool.scores("knn-distance"))
    is_selected = audit_scores > sorted(id_scores)[int(0.95 * len(id_scores)) - 1]
    selected_names = pool.target_set.image_names[is_selected].tolist()
    assert 1 < len(selected_names) < len(audit_scores)
    results.verdicts.record(pool.target_set.identities[is_selected][:1], "id", "existing note")
    existing_verdicts = {selected_names[0]: ("id", "existing note")}

    open_explorer(page, server, AUDIT_PATH)
    page.keyboard.press("o")
    expect(page.get_by_text("No verdict was saved")).to_be_visible()
    locate_outcome(page, "audit, above").click()
    locate_outcome(page, "ID, below").click(modifiers=["Shift"])
    wait_for_explorer(page)
    page.keyboard.press("o")
    expect(page.get_by_role("alert")).to_contain_text("already had a verdict")
    assert read_verdicts(results) == dict.fromkeys(selected_names, ("ood", "")) | existing_verdicts

    page.get_by_role("button", name="Replace with OOD").click()
    expect(locate_bar(page, "verdict", "OOD").locator(".count")).to_have_text(str(len(selected_names)))
    expect(locate_component(page, "gallery", "selection").locator(".badge").first).to_have_text("OOD")
    assert read_verdicts(results)[selected_names[0]] == ("ood", "existing note")

    open_page(page, "Review")
    expect(page.locator(".review[data-ready]")).to_be_visible()
    for key in "zz":
        page.keyboard.press(key)
    expect(page.get_by_text(f"Undid OOD for the {len(selected_names)} images in the selection")).to_be_visible()
    assert read_verdicts(results) == existing_verdicts


def test_verdict_while_selection_or_image_is_loading_labels_nothing(page, server, results):
    open_explorer(page, server, AUDIT_PATH)
    locate_outcome(page, "audit, above").click()
    actions_by_route = {
        "summary": locate_outcome(page, "audit, below").click,
        "image": locate_component(page, "gallery", "selection").locator(".tile").first.click,
    }
    held_routes = []
    for route_name, change_target in actions_by_route.items():
        wait_for_explorer(page)
        with page.route(f"**/explorer/{route_name}", lambda route: held_routes.append(route), times=1):
            with page.expect_request(f"**/explorer/{route_name}"):
                change_target()
            page.keyboard.press("o")
            expect(page.get_by_text("No verdict was saved")).to_be_visible()
            held_routes.pop().continue_()
    wait_for_explorer(page)
    wait_until_saved(page)
    assert read_verdicts(results) == {}


def test_image_panel_edits_verdict_and_explains_score(page, server, results):
    results.verdicts.record([results.sets["incoming"].identities[3]], "ood", "torn", label="<b>x</b>")
    open_explorer(page, server, f"{AUDIT_PATH}&set=incoming&image=3")
    preview = page.locator(".image-panel .preview")
    expect(preview).to_have_js_property("naturalWidth", IMAGE_SIDE_PIXELS)
    assert preview.bounding_box()["width"] == 4 * IMAGE_SIDE_PIXELS
    expect(page.get_by_text("Verdict: OOD: <b>x</b>. Note: torn")).to_be_visible()
    locate_button(page, "ID").click()
    expect(page.get_by_text("Saved ID for 0-003.png")).to_be_visible()
    assert read_verdicts(results) == {"0-003.png": ("id", "torn")}
    wait_for_explorer(page)
    page.keyboard.press("n")
    submit_input(page.get_by_label("Note"), "")
    expect(page.get_by_text("Verdict: ID", exact=True)).to_be_visible()
    wait_until_saved(page)
    assert read_verdicts(results) == {"0-003.png": ("id", "")}

    submit_input(page.get_by_label("Image number"), "4")
    expect(preview).to_have_attribute("alt", "0-004.png")
    expect(page.get_by_text("Verdict: none")).to_be_visible()
    page.get_by_text("Why this score?").click()
    for chart_name in ("distances", "by-direction", "by-member"):
        expect(locate_component(page, "chart", chart_name)).to_have_attribute("data-ready", "")
    expect(locate_component(page, "gallery", "group").locator("img").first).to_have_attribute("alt", "0-004.png")


def test_guest_can_select_but_not_label(browser_page, server, results):
    _, guest_token = server.tokens
    open_explorer(browser_page, server, f"{AUDIT_PATH}&token={guest_token}")
    locate_bar(browser_page, "set", "incoming").click()
    expect(browser_page.locator('[data-statistic="id"]')).to_have_text("0 ID")
    wait_for_explorer(browser_page)
    browser_page.keyboard.press("o")
    expect(browser_page.get_by_text("cannot change verdicts")).to_be_visible()
    expect(locate_button(browser_page, "Unsure")).to_have_count(0)
    assert read_verdicts(results) == {}


def assert_views_fit(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.wait_for_timeout(300)  # The views resize asynchronously.
    wait_for_explorer(page)
    for view in page.locator(".explorer :is(.plot-area, .chart-area, .tile-area):visible").all():
        box = view.bounding_box()
        assert min(box["width"], box["height"]) >= 80
        assert box["x"] + box["width"] <= width
        assert width == PHONE_WIDTH_PIXELS or box["y"] + box["height"] <= height
    assert page.evaluate(FIND_ILLEGIBLE_TEXT_SCRIPT) == []


def test_views_fit_one_screen_and_a_phone(page, server):
    open_explorer(page, server, "explorer?beside=percentiles&colour=label&set=novel&image=3")
    assert_views_fit(page, 1280, 720)
    assert_views_fit(page, PHONE_WIDTH_PIXELS, 844)
    locate_button(page, "Close the image").click()
    assert_views_fit(page, 1280, 720)
    assert_views_fit(page, 1920, 1080)
