"""Sharing the dashboard with guests."""

from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import visit_page
from oodscope_dashboard.server.links import build_qr_code_url
from support.on_demand_server import serve_dashboard
from support.page_helpers import locate_button


def test_owner_shares_guest_link_and_page_reports_server_restart(open_browser_page, trained_study):
    owner_page = open_browser_page()
    guest_page = open_browser_page()
    with serve_dashboard(trained_study, "--host", "0.0.0.0") as server:
        owner_token, guest_token = server.tokens
        # Opening the guest link must not replace the owner's cookie.
        for token in (owner_token, guest_token):
            visit_page(owner_page, server, f"data?token={token}")
        locate_button(owner_page, "Share").click()
        guest_url = owner_page.locator("code").inner_text()
        assert guest_url.endswith(f"?token={guest_token}")
        expect(owner_page.get_by_alt_text("as a QR code")).to_have_attribute("src", build_qr_code_url(guest_url))
        visit_page(guest_page, server, f"data?token={guest_token}")
        expect(locate_button(guest_page, "Share")).to_have_count(0)
    expect(owner_page.get_by_text("The oodscope server is not responding")).to_be_visible()
    with serve_dashboard(trained_study, "--host", "0.0.0.0", port=server.port):
        expect(owner_page.get_by_text("Open the new link that it printed")).to_be_visible()
