"""Reviewing a partial ranking while the full study is being computed."""

from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import navigate_to
from oodscope import open_study
from oodscope.cache.files import acquire_file_lock
from support.factories import large_study
from support.page_helpers import (
    get_cell_names,
    locate_button,
    locate_current_image,
    press_verdict_key,
    wait_until_saved,
)
from support.servers import serve_dashboard


def test_partial_ranking_is_labelled_stays_open_and_keeps_verdicts(browser_page, tmp_path):
    study = large_study(tmp_path)
    results = open_study(study)
    full_ranking_button = locate_button(browser_page, "Open the full ranking")
    with serve_dashboard(study) as server:
        # The lock on the weights file blocks the full study's training job.
        with acquire_file_lock(results.models["head"].get_weights_path(0)):
            navigate_to(browser_page, server)
            locate_button(browser_page, "Review the first ranked images").click()
            expect(browser_page.get_by_text("of 500 images, against 300 of 500 training images")).to_be_visible()
            expect(browser_page.locator(".finding")).to_have_text(["partial"])
            wait_until_saved(browser_page)
            reviewed_name = press_verdict_key(browser_page, "o")
            expect(locate_current_image(browser_page)).not_to_have_js_property("naturalWidth", 0)
            with browser_page.expect_download() as download:
                browser_page.keyboard.press("d")
            assert "A partial ranking" in download.value.path().read_text()
            partial_ranking_names = get_cell_names(browser_page)

        expect(full_ranking_button).to_be_visible()
        assert get_cell_names(browser_page) == partial_ranking_names
        full_ranking_button.click()
        expect(browser_page.get_by_text("A partial ranking")).to_have_count(0)
        expect(browser_page.get_by_role("heading", name="Audit", exact=True)).to_be_visible()
    assert results.audit().query("verdict == 'ood'")["image"].tolist() == [reviewed_name]
