"""Creating, editing and refitting a study in the browser."""

import pandas as pd
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import navigate_to, wait_until_idle
from oodscope import open_study
from support.factories import replace_in_study, write_outputs_study, write_shapes
from support.on_demand_server import start_server_process
from support.page_helpers import (
    get_cell_names,
    get_current_image_name,
    locate_button,
    open_page,
    open_tab,
    select_option,
    submit_input,
    wait_until_saved,
)

JOB_TIMEOUT_MS = 600_000


def serve_without_study(directory):
    def build_arguments(port):
        return ["-m", "oodscope", "show", "--no-open", "--port", port]

    return start_server_process(directory, build_arguments)


def visit_start_page(page, server, path=""):
    navigate_to(page, server, path)
    expect(page.get_by_role("heading", name="Start a study")).to_be_visible()
    wait_until_idle(page)


def submit_textbox(page, label, text):
    submit_input(page.get_by_role("textbox", name=label), text)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_audit_workflow_from_start_page_to_refit_survives_server_kill(browser_page, tmp_path):
    write_shapes(tmp_path / "train", {"round": 0, "square": 1}, 30, 0)
    write_shapes(tmp_path / "days/monday", {"": 0}, 8, 1)
    write_shapes(tmp_path / "days/monday", {"": 1}, 8, 1)
    write_shapes(tmp_path / "days/tuesday", {"": 4}, 14, 2)
    (tmp_path / "train/round/broken.png").touch()
    original_contents = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    outputs_study = replace_in_study(write_outputs_study(tmp_path), 'ood.far = "far.npz"', "")
    outputs_study.rename(tmp_path / "other.toml")
    study = tmp_path / "study.toml"
    selected_set = browser_page.locator(".audit-set[aria-pressed=true]")

    with serve_without_study(tmp_path) as server:
        visit_start_page(browser_page, server)
        submit_textbox(browser_page, "Training images", "train")
        expect(browser_page.get_by_text("61 images: round (31), square (30).")).to_be_visible()

        locate_button(browser_page, "Browse").last.click()
        for directory_name in ("days", "monday"):
            select_option(browser_page, "Subdirectory", directory_name)
            expect(browser_page.get_by_role("dialog").locator(".notice")).to_contain_text(f"/{directory_name}")
            wait_until_idle(browser_page)
        locate_button(browser_page, "Choose this directory").click()
        expect(browser_page.get_by_text("16 images, without class labels.")).to_be_visible()
        expect(browser_page.locator(".image-grid img")).to_have_count(24)

        submit_textbox(browser_page, "Name of the study", "?")
        wait_until_idle(browser_page)
        locate_button(browser_page, "Start").click()
        expect(browser_page.locator(".notice.error")).to_be_in_viewport(ratio=1)
        submit_textbox(browser_page, "Name of the study", "")
        expect(browser_page.locator(".notice.error")).to_have_count(0)
        locate_button(browser_page, "Start").click()
        expect(browser_page.locator(".finding")).to_have_text(["normal"], timeout=JOB_TIMEOUT_MS)

        initial_toml = study.read_text()
        open_page(browser_page, "Data")
        submit_textbox(browser_page, "Directory", "days/tuesday")
        locate_button(browser_page, "Add to the study").click()
        expect(browser_page.get_by_text("tuesday: 14 images")).to_be_visible(timeout=JOB_TIMEOUT_MS)
        assert study.read_text().replace('tuesday = "days/tuesday"\n', "") == initial_toml

        open_page(browser_page, "Review")
        browser_page.locator(".audit-set").filter(has_text="novel class").click()
        expect(selected_set).to_contain_text("0 of 14 reviewed")
        wait_until_saved(browser_page)
        reviewed_name = get_current_image_name(browser_page)
        browser_page.keyboard.type("lcrosses\n")
        wait_until_saved(browser_page)

    with serve_without_study(tmp_path) as server:
        visit_start_page(browser_page, server, "review?sets=tuesday")
        locate_button(browser_page, "Open the study").click()
        expect(selected_set).to_contain_text("1 of 14 reviewed", timeout=JOB_TIMEOUT_MS)
        wait_until_saved(browser_page)
        assert reviewed_name not in get_cell_names(browser_page)
        browser_page.locator(".grid-tile").last.click(modifiers=["Shift"])
        browser_page.keyboard.type("lCrosses\n")
        expect(browser_page.get_by_text("14 of 14 reviewed")).to_be_visible()

        open_page(browser_page, "Verdicts")
        locate_button(browser_page, "Copy the images").click()
        expect(browser_page.get_by_text("Copied 14 images")).to_be_visible()
        locate_button(browser_page, "Add 14 images and refit").click()
        expect(browser_page.get_by_text('New among its classes: "crosses".')).to_be_visible(timeout=JOB_TIMEOUT_MS)
        open_page(browser_page, "Data")
        open_tab(browser_page, "Training set check")
        expect(browser_page.get_by_text("mong 74 images")).to_be_visible()

        locate_button(browser_page, "Start another study").click()
        select_option(browser_page, "Existing study", "other.toml")
        wait_until_idle(browser_page)
        locate_button(browser_page, "Open the study").click()
        expect(browser_page.locator(".audit-set-title b")).to_have_text(["incoming"])

    assert read_files(tmp_path / "study-sorted/ood/crosses") == read_files(tmp_path / "days/tuesday")
    assert len(pd.read_csv(tmp_path / "study-sorted/sorted.csv")) == 14
    assert {path: path.read_bytes() for path in original_contents} == original_contents
    write_shapes(tmp_path / "unseen", {"": 4}, 5, 9)
    assert set(open_study(study).audit(tmp_path / "unseen")["prediction"]) == {"crosses"}
