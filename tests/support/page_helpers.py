"""Browser actions and assertions that only the tests use. The benchmarks' dashboard driver has the shared ones."""

import pandas as pd
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import wait_until_idle

READ_ALT_TEXTS_SCRIPT = "images => images.map(({alt}) => alt)"
# The listener runs in the capture phase, so it records the displayed image before the page handles the key.
RECORD_DISPLAYED_IMAGES_SCRIPT = """() => {
    window.displayedImageNames = [];
    const recordName = () => displayedImageNames.push(document.querySelector(".review .viewer-image")?.alt);
    addEventListener("keydown", recordName, {capture: true});
}"""


def select_option(page, label, option):
    page.get_by_role("combobox", name=label).first.click()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type(option)
    page.get_by_role("option", name=option, exact=True).click()


def submit_input(field, text):
    field.fill(text)
    field.page.keyboard.press("Enter")


def open_tab(page, title):
    page.get_by_role("tab", name=title, exact=True).click()
    expect(
        page.get_by_role("tabpanel", name=title, exact=True).get_by_test_id("stCaptionContainer").first
    ).to_be_visible()
    wait_until_idle(page)


def open_page(page, title):
    page.locator(f'a[data-testid^="stTopNav"]:visible:has(:text-is("{title}"))').first.click()
    expect(page.get_by_role("heading", name=title, exact=True)).to_be_visible()
    wait_until_idle(page)


def locate_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def download_file(button):
    """Click `button`, and return the path of the downloaded file."""
    with button.page.expect_download() as download:
        button.click()
    return download.value.path()


def locate_current_image(page):
    return page.locator(".review .viewer-image")


def get_current_image_name(page):
    expect(locate_current_image(page)).to_have_js_property("complete", True)
    return locate_current_image(page).get_attribute("alt")


def wait_until_saved(page):
    expect(page.locator(".verdict-bar:not([data-pending-requests='0']), .review:not([data-ready])")).to_have_count(0)
    wait_until_idle(page)


def press_verdict_key(page, key, note=None):
    """Press `key`, wait until the Review page displays another image, and return the previous image's name."""
    image_name = get_current_image_name(page)
    if note:
        type_note(page, note)
    page.keyboard.press(key)
    expect(locate_current_image(page)).not_to_have_attribute("alt", image_name)
    wait_until_saved(page)
    return image_name


def type_note(page, note):
    page.keyboard.type(f"n{note}\n")


def get_cell_names(page):
    """Return the image names in the Review page's grid."""
    return page.locator(".review .grid-tile img").evaluate_all(READ_ALT_TEXTS_SCRIPT)


def locate_cell(page, image_name):
    return page.locator(".review .grid-tile").filter(has=page.get_by_alt_text(image_name, exact=True))


def download_review_csv(page):
    """Download the Review page's CSV, and return it indexed by image name."""
    with page.expect_download() as download:
        page.keyboard.press("d")
    return pd.read_csv(download.value.path()).set_index("image")
