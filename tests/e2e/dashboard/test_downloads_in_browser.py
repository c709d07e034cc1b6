"""A download that depends on the browser's state."""

from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import visit_page
from support.factories import replace_in_study
from support.on_demand_server import serve_dashboard
from support.page_helpers import (
    download_review_csv,
    get_cell_names,
    locate_cell,
    press_verdict_key,
)


def test_review_csv_lists_grid_images_in_order_after_verdicts_change(open_browser_page, outputs_study):
    replace_in_study(outputs_study, '"far.npz"', '"id.npz"')  # a leak, which the page and the CSV must both report
    first_page = open_browser_page()
    second_page = open_browser_page()
    with serve_dashboard(outputs_study) as server:
        for page in (first_page, second_page):
            visit_page(page, server, "review?grouped=false")
        ood_name = press_verdict_key(first_page, "o")
        press_verdict_key(second_page, "j")
        unsure_name = press_verdict_key(second_page, "u")

        exported = download_review_csv(first_page)
        exported.index = exported.index.astype(str)
        assert exported.index.tolist() == get_cell_names(first_page)
        assert exported["verdict"].dropna().to_dict() == {ood_name: "ood", unsure_name: "unsure"}
        expect(locate_cell(first_page, unsure_name)).to_contain_text("Unsure")
        first_page.get_by_role("button", name="1 warning").click()
        assert exported["warning"].unique().tolist() == [first_page.locator(".notice.warning").inner_text()]
