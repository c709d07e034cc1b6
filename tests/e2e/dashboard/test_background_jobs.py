"""Cancelling and resuming the server's background job, as its owner and a guest see it."""

from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import locate_component, navigate_to, visit_page_in_session
from support.factories import SMALL_MODEL_TOML, replace_in_study, write_image_study, write_shapes
from support.on_demand_server import serve_dashboard
from support.page_helpers import locate_button, locate_current_image

LONG_TRAINING_SETTING = "epochs = 100000"
DETECTORS_TOML = '[detectors]\nuse = ["msp"]'


def test_guest_follows_owner_who_cancels_resumes_and_reloads(open_browser_page, tmp_path):
    model_toml = SMALL_MODEL_TOML.replace("epochs = 12", LONG_TRAINING_SETTING)
    study = write_image_study(tmp_path, model_toml + DETECTORS_TOML, 10)
    owner_page = open_browser_page()
    guest_page = open_browser_page()
    with serve_dashboard(study, "--host", "0.0.0.0") as server:
        owner_token, guest_token = server.tokens
        navigate_to(owner_page, server, f"?token={owner_token}")
        expect(owner_page.get_by_text("Training small").first).to_be_visible()
        locate_button(owner_page, "Cancel").click()
        navigate_to(guest_page, server, f"?token={guest_token}")
        for page in (owner_page, guest_page):
            expect(page.get_by_text("The computation was cancelled")).to_be_visible()
        expect(locate_button(guest_page, "Resume")).to_have_count(0)

        replace_in_study(study, LONG_TRAINING_SETTING, "epochs = 2")
        locate_button(owner_page, "Resume").dblclick()
        for page in (owner_page, guest_page):
            expect(locate_component(page, "chart", "intervals")).to_be_visible()

        with guest_page.expect_request("**/oodscope/queue") as request_info:
            visit_page_in_session(guest_page, server, "review?unflagged=true")
        write_shapes(tmp_path / "incoming", {"new": 5}, 2, 9)
        visit_page_in_session(owner_page, server, "audit")
        locate_button(owner_page, "Reload the study").click()
        expect(owner_page.get_by_text("of 20 images are flagged, and")).to_be_visible()
        visit_page_in_session(owner_page, server, "review?unflagged=true")
        expect(locate_current_image(owner_page)).to_be_visible()

        # The guest's request has ranks from the previous snapshot, which would now refer to other images.
        stale_request = request_info.value
        response = guest_page.request.post(stale_request.url, data=stale_request.post_data)
        assert response.status == 409
        assert "loaded again" in response.text()
