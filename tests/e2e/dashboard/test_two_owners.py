"""Two owners review the same image in separate browsers."""

from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import visit_page
from oodscope import open_study
from support.on_demand_server import serve_dashboard
from support.page_helpers import press_verdict_key, wait_until_saved


def test_saved_verdict_survives_undo_by_other_owner(open_browser_page, image_study):
    first_page = open_browser_page()
    second_page = open_browser_page()
    with serve_dashboard(image_study) as server:
        for page in (first_page, second_page):
            visit_page(page, server, "review?grouped=false")
        image_name = press_verdict_key(first_page, "o")
        assert press_verdict_key(second_page, "o") == image_name
        expect(second_page.get_by_text(f"Saved OOD for {image_name}.")).to_be_visible()
        first_page.keyboard.press("z")
        expect(first_page.get_by_text("Undid OOD")).to_be_visible()
        wait_until_saved(first_page)
    reviewed = open_study(image_study).audit().query("verdict != ''")
    assert reviewed[["image", "verdict"]].to_numpy().tolist() == [[image_name, "ood"]]
