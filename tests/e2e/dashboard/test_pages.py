"""The controls and downloads that need a browser, and the HTML report. The pages' content is tested without one."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import locate_component, visit_page, visit_page_in_session, wait_until_idle
from oodscope_dashboard.components.assets import build_module_url
from support.factories import SPECIAL_CHARACTER_NAMES, append_to_study, replace_in_study, write_shapes
from support.on_demand_server import serve_dashboard
from support.page_helpers import download_file, locate_button, open_page, open_tab, select_option, submit_input

DETECTORS_TOML = '[detectors]\nuse = ["msp", "energy", "mahalanobis", "knn-distance", "knn-plus"]'
PAGE_STATE_TIMEOUT_MS = 30_000
READ_PAGE_STATE_SCRIPT = """() => JSON.stringify([
    [...document.querySelectorAll(".notice, .tile, .flag-settings, [aria-selected=true]")].map((e) => e.textContent),
    [...document.querySelectorAll("[data-testid=stMain] input")].map((input) => input.value),
    [...document.querySelectorAll(".chart")].map((plot) => plot.data?.map(({name, x}) => [name, x])),
])"""


@pytest.fixture(scope="module")
def study(trained_study, tmp_path_factory):
    """Return a copy of `trained_study` with a second OOD set, on which other detectors are the best."""
    directory = shutil.copytree(trained_study.parent, tmp_path_factory.mktemp("pages") / "study")
    write_shapes(directory / "similar", {"": 0}, 30, 5)
    study_path = append_to_study(directory / trained_study.name, DETECTORS_TOML)
    return replace_in_study(study_path, "audit.incoming", 'ood.similar = "similar"\naudit.incoming')


@pytest.fixture(scope="module")
def server(study, browser):
    with serve_dashboard(study) as dashboard:
        yield dashboard


@pytest.fixture
def page(shared_browser_page):
    return shared_browser_page


def assert_url_reproduces_page(page, server):
    """Load the URL of `page` in a new session, and wait until it has the same notices, inputs and charts."""
    page.wait_for_timeout(500)
    wait_until_idle(page)
    expected = page.evaluate(READ_PAGE_STATE_SCRIPT)
    visit_page(page, server, page.url.removeprefix(server.url))
    page.wait_for_function(
        f"(expected) => ({READ_PAGE_STATE_SCRIPT})() === expected",
        arg=expected,
        polling=250,
        timeout=PAGE_STATE_TIMEOUT_MS,
    )


def test_visit_page_waits_for_delayed_chart_scripts(page, server):
    delayed_urls = []

    def delay_request(route):
        page.wait_for_timeout(1000)
        delayed_urls.append(route.request.url)
        route.continue_()

    for url_pattern in ("**/BidiComponent*.js", "**/plotly.js"):
        page.route(url_pattern, delay_request)
    visit_page(page, server)
    page.unroute_all()
    assert len(delayed_urls) == 2
    assert locate_component(page, "chart", "intervals").locator(".main-svg").count() > 0


def test_overview_downloads_figures_and_tables(page, server):
    visit_page_in_session(page, server)
    chart = locate_component(page, "chart", "intervals")
    chart.hover()
    svg_path = download_file(chart.get_by_role("button", name="Save as SVG"))
    png_path = download_file(chart.get_by_role("button", name="Save as PNG"))
    latex_path = download_file(page.get_by_role("button", name="LaTeX").first)
    assert svg_path.read_bytes().startswith(b"<svg")
    assert png_path.read_bytes().startswith(b"\x89PNG")
    assert latex_path.read_bytes().startswith(rb"\begin{tabular}")


def test_overview_links_to_errors_of_best_detector(page, server):
    visit_page_in_session(page, server)
    best_name = page.locator(".metric-table tbody th").first.inner_text()
    page.get_by_role("button", name="See where the best detector fails").click()
    expect(page.locator(".explorer[data-ready]")).to_be_visible()
    expect(page.get_by_role("combobox", name="Detector", exact=True)).to_have_value(best_name)


def test_chart_survives_cleanup_of_superseded_render(page, server):
    # Streamlit makes these calls when new data arrives while a render is starting.
    supersede_render_script = """async (plot, moduleUrl) => {
        const {default: render} = await import(moduleUrl);
        const cleanUp = render(plot.view.component);
        cleanUp();
        render({...plot.view.component});
        await new Promise(requestAnimationFrame);
        return plot.data?.length;
    }"""
    visit_page_in_session(page, server)
    chart = locate_component(page, "chart", "intervals")
    assert chart.evaluate(supersede_render_script, build_module_url("chart/index.js")) > 0


def test_class_names_are_literal_in_captions(page, server):
    visit_page_in_session(page, server, "data")
    captions = locate_component(page, "gallery", "sample-0").locator(".tile span").all_text_contents()
    assert set(SPECIAL_CHARACTER_NAMES) < set(captions)


def test_url_reproduces_page_in_new_session(page, server):
    visit_page_in_session(page, server, "curves")
    legend_entries = locate_component(page, "chart", "roc").locator(".legendtext")
    initial_entries = legend_entries.all_text_contents()
    select_option(page, "Pool", "similar")
    expect(legend_entries).not_to_have_text(initial_entries)  # The default detectors follow the pool.
    assert_url_reproduces_page(page, server)

    open_page(page, "K sensitivity and neighbour purity")
    open_tab(page, "Rare OOD")
    select_option(page, "Metric", "AUPR")
    assert_url_reproduces_page(page, server)
    expect(page.get_by_role("combobox", name="Pool")).to_have_value("similar")

    open_page(page, "Compare")
    select_option(page, "Detector", "knn-plus")
    expect(page.get_by_text("knn-plus: AUROC")).to_be_visible()
    submit_input(page.get_by_role("spinbutton", name="group").first, "7")
    expect(page.locator(".notice.info")).to_contain_text("knn-plus(group=7)")
    assert_url_reproduces_page(page, server)


def test_navigation_keeps_flag_settings_and_invalid_url_is_recoverable(page, server):
    visit_page_in_session(page, server, "audit?rate=20&flagged-by=knn-distance&flagged-by.knn-distance.k=3")
    locate_button(page, "Review").click()
    expect(page.locator(".review[data-ready]")).to_be_visible()
    open_page(page, "Verdicts")
    expect(page.locator(".flag-settings")).to_have_text("knn-distance(k=3) false-alarm rate 20%")
    assert "flagged-by=knn-distance" in page.url

    visit_page(page, server, "audit?rate=80&flagged-by=msp")
    expect(page.locator(".notice.error")).to_contain_text("The maximum is 50")
    locate_button(page, "Remove this parameter from the URL").click()
    expect(page.locator(".flag-settings")).to_have_text("msp false-alarm rate 5%")
    assert page.url.endswith("/audit?flagged-by=msp")


def test_review_button_of_single_audit_set_is_in_the_viewport(page, server):
    visit_page_in_session(page, server, "audit")
    expect(page.locator(".tile").last).to_be_in_viewport(ratio=1)
    expect(locate_button(page, "Review")).to_be_in_viewport(ratio=1)


def test_oversized_upload_is_rejected_and_camera_photo_is_scored(page, server, tmp_path):
    oversized_path = tmp_path / "oversized.png"
    oversized_path.write_bytes(bytes(51 * 2**20))
    visit_page_in_session(page, server, "try-image")
    page.locator("input[type=file]").set_input_files(oversized_path)
    expect(page.get_by_text(re.compile(r"must be 50.*MB or smaller")).first).to_be_attached()

    page.get_by_text("Use the camera").click()
    # Streamlit restarts the stream one second after it measures the widget, and ignores a click during the restart.
    page.wait_for_function("document.querySelector('video')?.currentTime > 2")
    page.get_by_role("button", name="Take Photo").click()
    expect(page.get_by_text("Your image. Prediction:")).to_be_visible()
    page.get_by_text("Use the camera").click()


def test_pages_render_after_cache_is_pruned(cli, page, image_study):
    append_to_study(image_study, DETECTORS_TOML)
    audit_directory = image_study.with_name("incoming")
    with serve_dashboard(image_study) as dashboard:
        visit_page(page, dashboard, "data")
        shutil.rmtree(audit_directory)
        write_shapes(audit_directory, {"": 1}, 3, 7)
        assert cli("cache", image_study, "--prune").returncode == 0
        for path in ("review", "explorer?pool=incoming&set=incoming&image=0", ""):
            visit_page_in_session(page, dashboard, path)
            assert page.locator(".notice.error:visible").all_inner_texts() == []
        page.goto("about:blank")
    assert "Nothing is removed" not in cli("cache", image_study, "--prune").stderr


def test_report_renders_figures_and_images_offline(cli, page, image_study):
    set_name = "</script><b>x</b>"
    replace_in_study(image_study, "ood.novel", f'ood."{set_name}"')
    append_to_study(image_study, DETECTORS_TOML)
    report_path = image_study.with_name("report.html")
    assert cli("report", image_study, report_path).returncode == 0
    page.goto(report_path.as_uri())
    expect(page.locator(".js-plotly-plot")).to_have_count(7)
    expect(page.get_by_role("heading", name=f"small against {set_name}")).to_be_visible()
    assert set_name in page.locator(".legendtext").all_text_contents()
    expect(page.locator("img").first).to_have_js_property("naturalWidth", 24)
