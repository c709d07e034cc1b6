"""The heatmap toggle in the Explorer and on the Try an image page."""

import base64

from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import visit_page, wait_until_idle
from oodscope import open_study
from oodscope.experiment.anomaly_maps import is_calibrated
from support.factories import write_defect_study
from support.heatmap_checks import assert_on_the_flaw, coloured
from support.on_demand_server import serve_dashboard


def read_heatmap_mask(page):
    data_url = page.locator("img.heatmap, .image-panel .preview").get_attribute("src")
    return coloured(base64.b64decode(data_url.partition(",")[2]))


def test_toggle_starts_calibration_and_heatmap_covers_defect(browser_page, tmp_path):
    study = write_defect_study(tmp_path, "crop = 0.5")
    toggle = browser_page.get_by_text("Heatmap", exact=True)
    with serve_dashboard(study) as server:
        for path in ("try-image", "explorer?image=1"):
            visit_page(browser_page, server, path)
        assert not is_calibrated(open_study(study).model_run())
        toggle.click()
        expect(
            browser_page.get_by_text("A spot at the right stands out: one as unusual is found in none of 30")
        ).to_be_visible()
        assert_on_the_flaw(read_heatmap_mask(browser_page), "at the right")

        visit_page(browser_page, server, "try-image")
        toggle.click()
        expect(browser_page.get_by_text("No spot stands out")).to_be_visible()
        assert not read_heatmap_mask(browser_page).any()
        browser_page.locator("input[type=file]").set_input_files(study.parent / "incoming/at the bottom.png")
        expect(browser_page.get_by_text("A spot at the bottom stands out")).to_be_visible()
        wait_until_idle(browser_page)
        assert_on_the_flaw(read_heatmap_mask(browser_page), "at the bottom")
