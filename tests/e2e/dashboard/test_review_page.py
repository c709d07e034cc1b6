"""The Review page's grid, image viewer, search and list of audit sets."""

import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import locate_component, visit_page
from support.factories import SPECIAL_CHARACTER_NAMES, replace_in_study, write_shapes
from support.page_helpers import (
    READ_ALT_TEXTS_SCRIPT,
    download_file,
    download_review_csv,
    get_cell_names,
    get_current_image_name,
    locate_cell,
    locate_current_image,
    open_page,
    press_verdict_key,
    wait_until_saved,
)

LONG_SET_NAME = "<b>a batch</b> with a name that is as long as the name of a directory"


@pytest.fixture(scope="module")
def study(trained_study, tmp_path_factory):
    """Return a copy of `trained_study` with no OOD set, and a second audit set that has one large image."""
    directory = shutil.copytree(trained_study.parent, tmp_path_factory.mktemp("review") / "study")
    write_shapes(directory / "crosses", {"": 4}, 40, 7)
    Image.effect_noise((3000, 2000), 90).save(directory / "crosses/Große.jpg")
    old_sets = 'ood.novel = "novel"\naudit.incoming = "incoming"'
    new_sets = f'audit.incoming = "incoming"\naudit."{LONG_SET_NAME}" = "crosses"'
    return replace_in_study(directory / trained_study.name, old_sets, new_sets)


@pytest.fixture
def review_page(page, server, results):
    visit_page(page, server, "review")
    wait_until_saved(page)
    return page


def read_verdict_titles(results):
    """Return the title of each stored verdict, by image name."""
    verdicts = results.verdicts.read_latest()
    titles = {}
    for image_set in results.sets.values():
        for image_name, identity in zip(image_set.image_names, image_set.identities, strict=True):
            if identity in verdicts:
                titles[str(image_name)] = verdicts[identity].title
    return titles


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    wait_until_saved(page)


def type_text(page, text):
    page.keyboard.type(text)
    wait_until_saved(page)


def test_verdict_applies_to_selection_made_by_clicks_or_keys(review_page, results):
    names = get_cell_names(review_page)
    locate_cell(review_page, names[1]).click()
    locate_cell(review_page, names[3]).click(modifiers=["Shift"])
    locate_cell(review_page, names[2]).click(modifiers=["ControlOrMeta"])
    locate_cell(review_page, names[5]).click(modifiers=["ControlOrMeta"])
    expect(review_page.get_by_text("3 selected")).to_be_visible()
    press_keys(review_page, "u")
    assert read_verdict_titles(results) == dict.fromkeys([names[1], names[3], names[5]], "unsure")

    press_keys(review_page, "z")
    assert read_verdict_titles(results) == {}
    assert get_current_image_name(review_page) == names[1]

    press_keys(review_page, "k", "x", "j", "j", "x", "i")
    assert read_verdict_titles(results) == dict.fromkeys([names[0], names[2]], "ID")

    press_keys(review_page, "z", "Shift+ArrowRight", "Escape", "o")
    assert read_verdict_titles(results) == {names[1]: "OOD"}

    press_keys(review_page, "a", "u")
    titles = read_verdict_titles(results)
    visible_count = len(titles)
    assert 6 <= visible_count <= 12
    assert titles == dict.fromkeys(names[:visible_count], "unsure") | {names[1]: "OOD"}


def test_group_key_labels_unreviewed_images_only_while_group_is_visible(review_page, results):
    group_names = review_page.locator(".group[aria-current] img").evaluate_all(READ_ALT_TEXTS_SCRIPT)
    press_verdict_key(review_page, "i")
    review_page.locator(".tile-grid").evaluate("grid => grid.scrollTo(0, grid.scrollHeight)")
    press_keys(review_page, "Shift+O")
    expect(review_page.get_by_text("the group was scrolled out of view")).to_be_visible()

    press_keys(review_page, "Shift+O")
    assert read_verdict_titles(results) == dict.fromkeys(group_names, "OOD") | {group_names[0]: "ID"}
    assert get_current_image_name(review_page) not in group_names
    progress_texts = review_page.locator(".audit-set small").all_inner_texts()
    assert sum(int(text.split()[0]) for text in progress_texts) == len(group_names)


def test_class_and_note_are_entered_by_keyboard(review_page, results):
    first_name, second_name = get_cell_names(review_page)[:2]
    training_class = SPECIAL_CHARACTER_NAMES[3]
    type_text(review_page, f"ntyped note\nl{training_class.upper()}\n")
    review_page.keyboard.type("lcancelled")
    press_keys(review_page, "Escape")
    type_text(review_page, "l<i>cans</i>\n")
    assert read_verdict_titles(results) == {first_name: f"ID: {training_class}", second_name: "OOD: <i>cans</i>"}
    expect(locate_cell(review_page, second_name)).to_have_text("OOD: <i>cans</i>")
    assert results.audit().query("note == 'typed note'")["image"].tolist() == [first_name]


def test_search_and_find_similar_include_unflagged_images_and_escape_restores_queue(review_page):
    press_verdict_key(review_page, "j")
    initial_name = get_current_image_name(review_page)
    type_text(review_page, "s0-01\n")
    expected_names = [f"0-{index:03}.png" for index in range(10, 20)]
    assert sorted(get_cell_names(review_page)) == expected_names
    assert sorted(download_review_csv(review_page).index) == expected_names

    query_name = get_current_image_name(review_page)
    press_keys(review_page, "f")
    similar_names = get_cell_names(review_page)
    assert similar_names[0] == query_name
    assert all(name.startswith("0-") for name in similar_names[:12])

    press_keys(review_page, "Escape")
    assert get_current_image_name(review_page) == initial_name


def test_viewer_fits_viewport_and_zooms_to_full_resolution(review_page):
    review_page.keyboard.press("s")
    review_page.keyboard.insert_text("gROße")
    press_keys(review_page, "Enter")
    assert get_current_image_name(review_page) == "Große.jpg"
    box = review_page.locator(".image-viewer").bounding_box()
    assert min(box["width"], box["height"]) >= 500
    assert box["y"] + box["height"] <= 720
    expect(locate_component(review_page, "gallery", "nearest").locator(".tile")).to_have_count(4)
    expect(review_page.locator(".explanation")).to_contain_text("ID image")

    image = locate_current_image(review_page)
    press_keys(review_page, "e")
    expect(image).to_have_js_property("naturalWidth", 3000)
    expect(image).to_have_js_property("offsetWidth", 3000)
    initial_x = image.bounding_box()["x"]
    press_keys(review_page, "ArrowRight")
    assert image.bounding_box()["x"] < initial_x
    press_keys(review_page, "Escape")
    expect(image).to_have_js_property("naturalWidth", 1024)


def test_audit_set_selection_updates_url_grid_and_csv(review_page, results):
    flagged_names = results.audit().query("flagged").groupby("set")["image"].agg(sorted)
    selected_set = review_page.locator(".audit-set[aria-pressed=true]")
    review_page.locator(".audit-set").filter(has_text=LONG_SET_NAME).click()
    expect(selected_set).to_contain_text(f"0 of {len(flagged_names[LONG_SET_NAME])} reviewed")
    wait_until_saved(review_page)

    review_page.reload()
    expect(selected_set).to_contain_text("novel class")
    wait_until_saved(review_page)
    assert sorted(download_review_csv(review_page).index) == flagged_names[LONG_SET_NAME]

    press_keys(review_page, "b")
    expect(selected_set).to_have_count(0)
    press_keys(review_page, "b")
    expect(selected_set).to_contain_text("incoming")
    wait_until_saved(review_page)
    assert sorted(get_cell_names(review_page)) == flagged_names["incoming"]


def test_audit_only_study_opens_on_audit_page_and_hides_neighbor_page(page, server):
    for path in ("", "audit"):
        visit_page(page, server, path)
        expect(page.get_by_role("heading", name="Audit", exact=True)).to_be_visible()
        expect(page.locator(".audit-set-title b")).to_have_text(["incoming", LONG_SET_NAME])
        expect(page.get_by_role("dialog")).to_have_count(0)
    assert page.get_by_role("combobox").locator("visible=true").count() == 0
    menu_text = page.get_by_test_id("stHeader").inner_text()
    assert "K sensitivity" not in menu_text
    assert menu_text.index("Audit") < menu_text.index("Overview")  # The Overview has only estimates.


def test_audit_only_report_has_diagnoses_and_verdicts(review_page, tmp_path):
    image_name = press_verdict_key(review_page, "o", "<b>torn</b>")
    open_page(review_page, "Verdicts")
    download_path = download_file(review_page.get_by_role("button", name="The report"))
    report_path = shutil.copy(download_path, tmp_path / "report.html")
    review_page.goto(report_path.as_uri())
    for heading in (f"{LONG_SET_NAME}: novel class", "Reviewed as OOD (1)"):
        expect(review_page.get_by_role("heading", name=heading)).to_be_visible()
    expect(review_page.get_by_text(f"{image_name}: <b>torn</b>")).to_be_visible()
    expect(review_page.get_by_role("heading", name="Detectors")).to_have_count(0)
