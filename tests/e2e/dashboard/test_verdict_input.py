"""Entering verdicts in the browser: rapid keys, concurrent pages and failed requests."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pandas as pd
import pytest
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import locate_component, navigate_to, visit_page
from oodscope import open_study
from oodscope_dashboard.server.heatmaps import build_heatmap_url
from support.factories import write_shapes
from support.on_demand_server import serve_dashboard
from support.page_helpers import (
    RECORD_DISPLAYED_IMAGES_SCRIPT,
    download_file,
    download_review_csv,
    get_current_image_name,
    locate_cell,
    locate_current_image,
    open_page,
    press_verdict_key,
    select_option,
    type_note,
    wait_until_saved,
)

ALL_IMAGES_PATH = "review?grouped=false&unflagged=true"
VERDICTS_BY_KEY = {"o": "ood", "i": "id", "u": "unsure"}
BLANK_IMAGE_NAMES = [f"blank-{index}.png" for index in range(5)]


@pytest.fixture(scope="module")
def study(trained_study, tmp_path_factory):
    directory = shutil.copytree(trained_study.parent, tmp_path_factory.mktemp("verdicts") / "study")
    return directory / trained_study.name


def read_verdicts(results):
    """Return the stored (verdict, note) of each reviewed image, by image name."""
    reviewed = results.audit().query("verdict != ''")
    return {row.image: (row.verdict, row.note) for row in reviewed.itertuples()}


@contextmanager
def load_cpu(process_count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(process_count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("busy_process_count", [0, os.cpu_count()], ids=["idle", "busy"])
def test_rapid_keys_each_label_displayed_image(page, server, results, busy_process_count):
    keys = ("oiu" * 7)[:20]
    visit_page(page, server, ALL_IMAGES_PATH)
    expect(locate_current_image(page)).to_have_js_property("complete", True)
    page.evaluate(RECORD_DISPLAYED_IMAGES_SCRIPT)
    with load_cpu(busy_process_count):
        for key in keys:
            page.keyboard.press(key)
            page.wait_for_timeout(150)
        wait_until_saved(page)
    displayed_names = page.evaluate("displayedImageNames")
    assert len(set(displayed_names)) == 20
    expected = {name: (VERDICTS_BY_KEY[key], "") for name, key in zip(displayed_names, keys, strict=True)}
    assert read_verdicts(results) == expected


def test_key_repeat_and_double_click_act_once_and_each_undo_reverts_one_verdict(page, server, results):
    visit_page(page, server, ALL_IMAGES_PATH)
    names = [get_current_image_name(page)]
    for _ in range(8):
        page.keyboard.down("o")
        page.wait_for_timeout(40)
    page.keyboard.up("o")
    names.append(get_current_image_name(page))
    page.get_by_role("button", name="Unsure").dblclick()
    names += [press_verdict_key(page, "i") for _ in range(3)]
    verdicts = read_verdicts(results)
    assert [verdicts[name][0] for name in names] == ["ood", "unsure", "id", "id", "id"]

    for key in "zzzo":
        page.keyboard.press(key)
    wait_until_saved(page)
    assert read_verdicts(results) == {names[0]: ("ood", ""), names[1]: ("unsure", ""), names[2]: ("ood", "")}


def test_conflicting_verdict_needs_confirmation_and_csv_has_stored_verdicts(open_browser_page, server, results):
    stale_page = open_browser_page()
    other_page = open_browser_page()
    for page in (stale_page, other_page):
        visit_page(page, server, ALL_IMAGES_PATH)
    first_name = press_verdict_key(other_page, "o", "<b>torn</b>")
    second_name = press_verdict_key(other_page, "u")

    assert press_verdict_key(stale_page, "i") == first_name
    assert press_verdict_key(stale_page, "i") == second_name
    conflict_message = f"{first_name} already has the verdict OOD, with the note “<b>torn</b>”"
    expect(stale_page.get_by_role("alert").first).to_contain_text(conflict_message)
    assert read_verdicts(results) == {first_name: ("ood", "<b>torn</b>"), second_name: ("unsure", "")}

    stale_page.get_by_role("button", name="Replace with ID").first.click()
    stale_page.get_by_role("button", name="Keep").click()
    wait_until_saved(stale_page)
    assert read_verdicts(results) == {first_name: ("id", "<b>torn</b>"), second_name: ("unsure", "")}
    assert download_review_csv(stale_page)["verdict"].dropna().to_dict() == {first_name: "id", second_name: "unsure"}


def test_heatmap_follows_current_image_and_does_not_block_keys(page, server, results):
    pool = results.pool("incoming")
    heatmap = page.locator(".review .heatmap")
    paused_routes = []
    visit_page(page, server, ALL_IMAGES_PATH)
    expect(locate_component(page, "gallery", "nearest")).to_be_visible()
    page.route("**/oodscope/heatmap/**", lambda route: paused_routes.append(route), times=1)
    page.keyboard.press("h")
    first_name = press_verdict_key(page, "o")
    second_name = press_verdict_key(page, "i")
    expect(heatmap).to_have_text("Computing the heatmap…")
    assert read_verdicts(results) == {first_name: ("ood", ""), second_name: ("id", "")}

    paused_routes[0].continue_()
    image_index = pool.target_set.image_names.tolist().index(get_current_image_name(page))
    expect(heatmap.locator("img")).to_have_attribute("src", build_heatmap_url(pool, len(pool.id_set) + image_index))
    assert heatmap.locator("img").bounding_box() == locate_current_image(page).bounding_box()
    page.keyboard.press("h")
    expect(heatmap).to_be_hidden()


def test_note_is_saved_with_its_own_image(page, server, results):
    visit_page(page, server, f"{ALL_IMAGES_PATH}&verdict=any")
    first_name = press_verdict_key(page, "j", "first note")
    second_name = press_verdict_key(page, "o")
    for key in "kkokk":
        press_verdict_key(page, key)
    assert read_verdicts(results) == {first_name: ("ood", "first note"), second_name: ("ood", "")}

    assert press_verdict_key(page, "i") == first_name
    assert read_verdicts(results)[first_name] == ("id", "first note")

    type_note(page, "second note")
    wait_until_saved(page)
    assert get_current_image_name(page) == second_name
    assert read_verdicts(results)[second_name] == ("ood", "second note")

    page.keyboard.type("n\n")  # The note is not edited.
    page.keyboard.press("n")
    expect(page.get_by_role("textbox", name="Note")).to_have_value("second note")
    page.keyboard.press("Delete")
    page.keyboard.press("Enter")
    wait_until_saved(page)
    assert read_verdicts(results)[second_name] == ("ood", "")


def test_key_after_changing_verdict_filter_is_a_shortcut(page, server, results):
    visit_page(page, server, ALL_IMAGES_PATH)
    select_option(page, "Verdict", "any")
    page.wait_for_url("**verdict=any*")
    wait_until_saved(page)
    image_name = press_verdict_key(page, "o")
    assert read_verdicts(results) == {image_name: ("ood", "")}


@pytest.mark.usefixtures("results")
def test_failed_verdict_request_shows_alert_and_leaves_image_unlabelled(page, server):
    visit_page(page, server, ALL_IMAGES_PATH)
    page.route("**/oodscope/verdicts", lambda route: route.abort())
    image_name = press_verdict_key(page, "o")
    expect(page.get_by_role("alert")).to_contain_text(f"OOD for {image_name} was not saved")
    expect(locate_cell(page, image_name)).not_to_contain_text("OOD")


@pytest.mark.usefixtures("results")
def test_groups_are_complete_when_grid_is_laid_out_late(browser_page, server):
    browser_page.add_init_script("""window.hidingSheet = new CSSStyleSheet();
        hidingSheet.replaceSync(".review { display: none }");
        document.adoptedStyleSheets.push(hidingSheet)""")
    navigate_to(browser_page, server, "review")
    browser_page.locator(".review").wait_for(state="attached")
    browser_page.evaluate("hidingSheet.replaceSync('')")
    wait_until_saved(browser_page)
    blank_group = browser_page.locator(".group").filter(has=browser_page.get_by_alt_text("blank-2.png"))
    expect(blank_group.locator(".grid-tile")).to_have_count(5)


def test_pages_and_downloads_warn_about_changed_directory(browser_page, image_study):
    audit_directory = image_study.with_name("incoming")
    warning = browser_page.get_by_text('Set "incoming" has changed')
    with serve_dashboard(image_study) as server:
        visit_page(browser_page, server, "review")
        os.utime(audit_directory / "0-000.png")
        assert "has changed" not in download_review_csv(browser_page).to_csv()
        expect(warning).to_have_count(0)

        write_shapes(audit_directory, {"new": 5}, 2, 9)
        (audit_directory / "5-000.png").unlink()
        expect(warning).to_be_visible()  # No input has triggered a rerun.
        assert download_review_csv(browser_page)["warning"].str.contains("2 added, 1 removed").all()
        for path in ("review", "explorer", "curves", ""):
            visit_page(browser_page, server, path)
            expect(warning).to_be_visible()

        chart = locate_component(browser_page, "chart", "intervals")
        chart.hover()
        table_buttons = [browser_page.get_by_role("button", name=name).first for name in ("CSV", "Markdown", "LaTeX")]
        for button in (chart.get_by_role("button", name="Save as SVG"), *table_buttons):
            assert " changed " in download_file(button).read_text()


def test_verdicts_survive_server_kill_cache_deletion_and_file_rename(open_browser_page, image_study):
    first_page = open_browser_page()
    second_page = open_browser_page()
    expected = {}
    with serve_dashboard(image_study) as server:
        for page in (first_page, second_page):
            visit_page(page, server, "review?grouped=false")
        for _ in range(3):
            press_verdict_key(second_page, "j")
        expected[press_verdict_key(first_page, "o")] = "ood"
        expected[press_verdict_key(second_page, "i")] = "id"
        corrected_name = press_verdict_key(first_page, "i")
        press_verdict_key(first_page, "z")
        expected[press_verdict_key(first_page, "u", "=check again")] = "unsure"
        assert expected[corrected_name] == "unsure"
        assert len(expected) == 3
    second_page.close()

    shutil.rmtree(image_study.with_name("cache"))
    audit_directory = image_study.with_name("incoming")
    (audit_directory / corrected_name).rename(audit_directory / "renamed.png")
    expected["renamed.png"] = expected.pop(corrected_name)
    with serve_dashboard(image_study) as server:
        visit_page(first_page, server, "review?verdict=unsure")
        expect(locate_current_image(first_page)).to_have_attribute("alt", "renamed.png")
        assert download_review_csv(first_page).index.tolist() == ["renamed.png"]
        open_page(first_page, "Verdicts")
        expect(first_page.get_by_text("1 of the 2 judged OOD or ID were right")).to_be_attached()
        csv_path = download_file(first_page.get_by_role("button", name="Every image, with its flag"))

    exported = pd.read_csv(csv_path).set_index("image")
    flag_settings = exported[["model", "detector", "rate"]].drop_duplicates()
    assert flag_settings.to_numpy().tolist() == [["small", "fused-pool", 0.05]]
    assert exported["verdict"].dropna().to_dict() == expected
    assert exported["note"].dropna().to_dict() == {"renamed.png": "'=check again"}


def test_owner_labels_group_and_guest_cannot_label(open_browser_page, image_study):
    results = open_study(image_study)
    pool = results.pool("incoming")
    owner_page = open_browser_page()
    guest_page = open_browser_page()

    def read_image_names(verdict):
        return set(results.audit().query("verdict == @verdict")["image"])

    with serve_dashboard(image_study, "--host", "0.0.0.0") as server:
        owner_token, guest_token = server.tokens
        visit_page(guest_page, server, f"review?token={guest_token}")
        expect(guest_page.get_by_text("cannot change verdicts")).to_be_visible()
        guest_page.keyboard.press("o")
        press_verdict_key(guest_page, "j")
        body = {"image_ids": [pool.target_set.identities[0]], "verdict": "ood", "note": "", "seen_verdicts": {}}
        response = guest_page.request.post(f"{server.url}oodscope/verdicts", data=body)
        assert response.status == 403
        assert response.text() == "Guests cannot change verdicts."
        assert not results.verdicts.read_latest()

        visit_page(owner_page, server, f"review?token={owner_token}")
        assert "token" not in owner_page.url
        for image_name in BLANK_IMAGE_NAMES:  # A group verdict requires the whole group to be in the viewport.
            locate_cell(owner_page, image_name).scroll_into_view_if_needed()
        locate_cell(owner_page, "blank-2.png").click()
        press_verdict_key(owner_page, "Shift+O")
        assert read_image_names("ood") == set(BLANK_IMAGE_NAMES)
