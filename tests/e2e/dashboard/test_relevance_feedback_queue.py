"""The Review page while relevance feedback reorders its queue."""

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import locate_component, visit_page, wait_until_idle
from support.factories import CLUSTER_SIZE, write_clusters_study
from support.on_demand_server import serve_dashboard
from support.page_helpers import (
    RECORD_DISPLAYED_IMAGES_SCRIPT,
    get_cell_names,
    get_current_image_name,
    locate_button,
    locate_current_image,
    press_verdict_key,
    type_note,
    wait_until_saved,
)

REVIEW_PATH = "review?flagged-by=knn-distance&grouped=false"
# The only flagged image of the first cluster, and that cluster's other images.
OUTLIER_NAME = "incoming.npz#0"
SIMILAR_IMAGE_NAMES = {f"incoming.npz#{row}" for row in range(1, CLUSTER_SIZE)}
VERDICTS_BY_KEY = {"o": "ood", "i": "id", "u": "unsure"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_clusters_study(tmp_path_factory.mktemp("clusters"))


def read_verdicts(results):
    reviewed = results.audit(detector="knn-distance").query("verdict != ''")
    return reviewed.set_index("image")["verdict"].to_dict()


def list_default_queue(results):
    """Return the names of the flagged images, followed by those of the images similar to a confirmed outlier."""
    queue = results.queue(detector="knn-distance").query("flagged or like != ''")
    return queue.sort_values("flagged", ascending=False, kind="stable")["image"].tolist()


def advance_to_image(page, image_names):
    """Press J until the current image is one of `image_names`."""
    while get_current_image_name(page) not in image_names:
        press_verdict_key(page, "j")


def test_verdict_reorders_only_images_not_yet_displayed(page, server, results):
    visit_page(page, server, f"{REVIEW_PATH}&unflagged=true")
    advance_to_image(page, {OUTLIER_NAME})
    old_names = get_cell_names(page)
    paused_routes = []
    page.route("**/oodscope/queue", lambda route: paused_routes.append(route), times=1)
    with page.expect_request("**/oodscope/queue"):
        page.keyboard.press("o")
    current_name = get_current_image_name(page)
    page.keyboard.type("nunfinished note")
    paused_routes[0].continue_()
    wait_until_saved(page)
    assert get_current_image_name(page) == current_name
    expect(page.get_by_role("textbox", name="Note")).to_have_value("unfinished note")

    new_names = get_cell_names(page)
    is_unchanged = [old_name == new_name for old_name, new_name in zip(old_names, new_names, strict=False)]
    unchanged_count = is_unchanged.index(False)
    assert unchanged_count > old_names.index(current_name) + 6
    reordered_names = new_names[unchanged_count:]
    queue_names = results.queue(detector="knn-distance")["image"]
    expected_names = [name for name in queue_names if name not in new_names[:unchanged_count]]
    assert reordered_names == expected_names[: len(reordered_names)]


def test_promoted_image_names_its_outlier_and_survives_back_and_reload(page, open_browser_page, server, results):
    visit_page(page, server, REVIEW_PATH)
    expect(page.locator(".review")).not_to_contain_text("not flagged")
    expect(page.get_by_role("button", name="Heatmap")).to_be_hidden()
    advance_to_image(page, {OUTLIER_NAME})
    press_verdict_key(page, "o")
    advance_to_image(page, SIMILAR_IMAGE_NAMES)
    promoted_name = get_current_image_name(page)
    expect(page.get_by_text("Not flagged, but similar to this confirmed outlier")).to_be_visible()
    expect(locate_component(page, "gallery", "similar-outlier").locator("img")).to_have_attribute("alt", OUTLIER_NAME)

    page.keyboard.press("v")
    expect(page.get_by_role("heading", name="Explorer")).to_be_visible()
    wait_until_idle(page)
    page.go_back()
    expect(locate_current_image(page)).to_have_attribute("alt", promoted_name)
    wait_until_saved(page)
    press_verdict_key(page, "z")
    assert get_current_image_name(page) == OUTLIER_NAME
    assert read_verdicts(results) == {}
    press_verdict_key(page, "o")

    for session_page in (page, open_browser_page()):
        visit_page(session_page, server, REVIEW_PATH)
        assert get_cell_names(session_page) == list_default_queue(results)


def test_rapid_keys_label_displayed_images_while_queue_is_reordered(page, server, results):
    keys = "oouoio" * 3
    visit_page(page, server, REVIEW_PATH)
    advance_to_image(page, {OUTLIER_NAME})
    page.evaluate(RECORD_DISPLAYED_IMAGES_SCRIPT)
    press_verdict_key(page, "o")
    for key in keys:
        page.keyboard.press(key)
        page.wait_for_timeout(100)
    wait_until_saved(page)

    displayed_names = page.evaluate("displayedImageNames")
    assert len(set(displayed_names)) == 1 + len(keys)
    assert SIMILAR_IMAGE_NAMES & set(displayed_names)
    expected = {name: VERDICTS_BY_KEY[key] for name, key in zip(displayed_names, "o" + keys, strict=True)}
    assert read_verdicts(results) == expected


def test_last_flag_is_followed_by_images_it_promotes(page, server, results):
    other_flags = results.audit(detector="knn-distance").query("flagged and image != @OUTLIER_NAME")
    results.verdicts.record(results.sets["incoming"].identities[other_flags["row"]], "unsure")
    visit_page(page, server, REVIEW_PATH)
    assert press_verdict_key(page, "o") == OUTLIER_NAME
    displayed_names = {press_verdict_key(page, "u") for _ in range(len(SIMILAR_IMAGE_NAMES) - 1)}
    displayed_names.add(get_current_image_name(page))
    assert displayed_names == SIMILAR_IMAGE_NAMES
    page.keyboard.press("u")
    expect(page.get_by_text("No more images match the filters")).to_be_visible()


def test_current_image_and_note_survive_reload_from_other_session(browser_page, open_browser_page, tmp_path):
    other_page = open_browser_page()
    audit_path = tmp_path / "incoming.npz"
    with serve_dashboard(write_clusters_study(tmp_path)) as dashboard:
        visit_page(browser_page, dashboard, REVIEW_PATH)
        advance_to_image(browser_page, {OUTLIER_NAME})
        type_note(browser_page, "draft")
        np.savez(audit_path, features=np.load(audit_path)["features"][: CLUSTER_SIZE + 4])
        visit_page(other_page, dashboard, REVIEW_PATH)
        locate_button(other_page, "Reload the study").click()
        expect(other_page.get_by_text("0 of 5 reviewed")).to_be_visible()

        browser_page.keyboard.press("f")  # "Find similar" sends a request, which detects the new snapshot.
        expect(browser_page.get_by_text("0 of 5 reviewed")).to_be_visible()
        assert get_current_image_name(browser_page) == OUTLIER_NAME
        expect(browser_page.get_by_role("textbox", name="Note")).to_have_value("draft")
