"""History, reloads and scroll positions, with mouse and touch input, in a browser without the Navigation API."""

import pytest
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import locate_component, visit_page, visit_page_in_session, wait_until_idle
from support.on_demand_server import serve_dashboard
from support.page_helpers import locate_button, open_page

PHONE_OPTIONS = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
REMOVE_NAVIGATION_API_SCRIPT = "delete window.navigation"


@pytest.fixture(scope="module")
def server(trained_study, browser):
    with serve_dashboard(trained_study) as dashboard:
        yield dashboard


@pytest.fixture(scope="module")
def page(shared_browser_page, server):
    shared_browser_page.add_init_script(REMOVE_NAVIGATION_API_SCRIPT)
    # The viewport is so low that every page scrolls.
    shared_browser_page.set_viewport_size({"width": 1280, "height": 400})
    visit_page(shared_browser_page, server, "data")
    assert shared_browser_page.evaluate("typeof navigation") == "undefined"
    return shared_browser_page


def get_scroll_top(page):
    return page.get_by_test_id("stMain").evaluate("main => main.scrollTop")


def expect_page(page, title, scroll_top=None):
    expect(page.get_by_role("heading", name=title, exact=True)).to_be_attached()
    wait_until_idle(page)
    if scroll_top is not None:
        page.wait_for_function(f"Math.abs(document.querySelector('[data-testid=stMain]').scrollTop - {scroll_top}) < 2")


def expect_opened_image(page, image_name):
    expect(page.locator(".image-panel .preview")).to_have_attribute("alt", image_name)
    wait_until_idle(page)


def click_last_tile(page):
    """Scroll to the last tile and click it. Return its image's name and the scroll offset."""
    tile = page.locator(".tile:visible").last
    tile.scroll_into_view_if_needed()
    image_name = tile.locator("img").get_attribute("alt")
    page.wait_for_timeout(200)
    scroll_top = get_scroll_top(page)
    tile.click()
    return image_name, scroll_top


def swipe_up(page, element):
    box = element.bounding_box()
    start_x = box["x"] + box["width"] / 2
    start_y = min(box["y"] + box["height"] - 60, 780)
    session = page.context.new_cdp_session(page)
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": start_x, "y": start_y}]})
    for step in range(1, 10):
        point = {"x": start_x + step, "y": start_y - 20 * step}
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_timeout(500)
    wait_until_idle(page)


@pytest.mark.parametrize(
    ("path", "title"),
    [
        ("review?grouped=false", "Review"),
        ("audit", "Audit"),
        ("neighbors?section=Neighbour+purity&k=3", "K sensitivity and neighbour purity"),
    ],
)
def test_tile_click_adds_one_history_entry_and_back_restores_scroll_position(page, server, path, title):
    visit_page_in_session(page, server, path)
    initial_url = page.url
    initial_entry_count = page.evaluate("history.length")
    image_name, scroll_top = click_last_tile(page)
    expect_opened_image(page, image_name)
    expect_page(page, "UMAP Explorer")
    assert page.evaluate("history.length") == initial_entry_count + 1

    page.go_back()
    expect_page(page, title, scroll_top)
    assert page.url == initial_url


def test_forward_and_reload_restore_image_and_back_then_restores_scroll_position(page, server):
    visit_page_in_session(page, server, "data")
    image_name, scroll_top = click_last_tile(page)
    assert scroll_top > 0
    expect_opened_image(page, image_name)
    page.go_back()
    expect_page(page, "Data", scroll_top)
    page.go_forward()
    expect_opened_image(page, image_name)
    page.reload()
    expect_opened_image(page, image_name)
    page.go_back()
    expect_page(page, "Data", scroll_top)

    open_page(page, "Compare")
    expect_page(page, "Compare", 0)


@pytest.mark.parametrize(
    ("path", "title", "open_next_page"),
    [
        ("review?rate=20&flagged-by=msp&grouped=false", "Review", lambda page: open_page(page, "Verdicts")),
        ("audit?rate=20", "Audit", lambda page: locate_button(page, "Review").click()),
    ],
    ids=["menu", "button"],
)
def test_back_restores_parameters_of_unopened_popover(page, server, path, title, open_next_page):
    visit_page_in_session(page, server, path)
    initial_url = page.url
    initial_entry_count = page.evaluate("history.length")
    open_next_page(page)
    expect(page.get_by_role("heading", name=title, exact=True)).to_have_count(0)
    wait_until_idle(page)
    assert page.evaluate("history.length") == initial_entry_count + 1

    page.go_back()
    expect_page(page, title)
    assert page.url == initial_url
    expect(page.locator(".flag-settings")).to_contain_text("rate 20%")


def test_review_double_click_opens_image(page, server):
    visit_page_in_session(page, server, "review")
    thumbnail = page.locator(".grid-tile img").nth(1)
    image_name = thumbnail.get_attribute("alt")
    thumbnail.dblclick()
    expect_opened_image(page, image_name)


def test_try_image_keeps_upload_and_sliders_until_discarded(page, server, trained_study):
    scored_image = page.locator(".uploaded-image")
    visit_page_in_session(page, server, "try-image")
    page.locator("input[type=file]").set_input_files(trained_study.parent / "novel/cross/4-000.png")
    expect(page.get_by_text("Your image.")).to_be_visible()
    wait_until_idle(page)
    original_url = scored_image.get_attribute("src")
    page.get_by_role("slider", name="Noise").press("End")
    expect(scored_image).not_to_have_attribute("src", original_url)
    wait_until_idle(page)
    noisy_url = scored_image.get_attribute("src")

    image_name, scroll_top = click_last_tile(page)
    expect_opened_image(page, image_name)
    page.go_back()
    expect_page(page, "Try an image", scroll_top)
    expect(scored_image).to_have_attribute("src", noisy_url)
    locate_button(page, "Discard my image").click()
    expect(page.get_by_text("An ID image.")).to_be_visible()


def test_phone_swipe_over_chart_only_scrolls_and_menu_closes_after_tap(open_browser_page, server):
    page = open_browser_page(**PHONE_OPTIONS)
    page.add_init_script(REMOVE_NAVIGATION_API_SCRIPT)
    visit_page(page, server, "curves")
    chart = locate_component(page, "chart", "roc")
    chart.scroll_into_view_if_needed()
    initial_scroll_top = get_scroll_top(page)
    initial_url = page.url
    swipe_up(page, chart)
    assert get_scroll_top(page) > initial_scroll_top + 50
    assert page.url == initial_url

    page.get_by_test_id("stExpandSidebarButton").tap()
    page.get_by_role("link", name="Data").tap()
    expect_page(page, "Data", 0)
    expect(page.get_by_test_id("stSidebar")).to_have_attribute("data-collapsed", "true")
