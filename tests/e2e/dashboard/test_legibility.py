"""The pages of a study with many sets and classes, long names, and a model that supports only some detectors."""

import re
from importlib.resources import files
from urllib.parse import parse_qs, urlencode, urlsplit

import pandas as pd
import pytest
from playwright.sync_api import expect

from benchmarks.support.dashboard_driver import (
    PAGE_PATHS,
    VIEWPORT,
    locate_component,
    visit_page_in_session,
    wait_until_idle,
)
from support.factories import write_head_model, write_shapes, write_study
from support.on_demand_server import serve_dashboard
from support.page_helpers import download_file, select_option, submit_input

FIND_ILLEGIBLE_TEXT_SCRIPT = files("support").joinpath("find_illegible_text.js").read_text("utf-8")
CHARTS_ARE_RESIZED_SCRIPT = """() => [...document.querySelectorAll(".chart[data-ready]")].every(
    (plot) => Math.abs(plot._fullLayout.width - plot.clientWidth) <= 1
)"""
CONTENT_SELECTOR = ".chart .main-svg, .tile, .katex, .st-key-download-audit-csv, button:has-text('Rank the detectors')"
PHONE_VIEWPORT = {"width": 390, "height": 800}
NAME_LENGTH = 60


def build_long_name(prefix, suffix="s"):
    padded_prefix = f"{prefix} photographed at the northern warehouse during the winter of 2024"
    return padded_prefix[: NAME_LENGTH - len(suffix)] + suffix


OOD_SET_NAMES = [build_long_name("Anomalies", f" no. {set_index}") for set_index in range(8)]
HEAD_MODEL = build_long_name("A head on features")
FROZEN_MODEL = build_long_name("Features alone")
CUSTOM_DETECTOR = build_long_name("Ours (v2), for goods")
CUSTOM_DETECTOR_SOURCE = f'''
from dataclasses import dataclass
from oodscope import NeighborDetector

@dataclass(frozen=True)
class CustomDetector(NeighborDetector):
    """The distance to the kth neighbour, plus the mean distance to some others."""

    name = "{CUSTOM_DETECTOR}"
    ranks: tuple[int, ...] = (0, 1)

    def sweep(self, reference, outputs, ks):
        distances = reference.neighbors(outputs).distances
        return distances[:, ks - 1] + distances[:, list(self.ranks)].mean(axis=1, keepdims=True)
'''


def write_long_names_study(directory):
    id_classes = {build_long_name(f"{class_index:02} Goods"): class_index % 4 for class_index in range(100)}
    write_shapes(directory / "train", id_classes, 3, 0)
    write_shapes(directory / "id", id_classes, 1, 1)
    data_lines = ['train = "train"', 'id = "id"']
    for set_index, set_name in enumerate(OOD_SET_NAMES):
        ood_classes = {build_long_name(f"Defect {set_index}.{shape_index}"): shape_index for shape_index in (3, 4, 5)}
        write_shapes(directory / f"ood{set_index}", ood_classes, 4, 2 + set_index)
        data_lines.append(f'ood."{set_name}" = "ood{set_index}"')
    for set_index in range(2):
        set_name = build_long_name("A delivery", f" no. {set_index}")
        write_shapes(directory / f"audit{set_index}", {"a": 0, "b": 5}, 8, 10 + set_index)
        data_lines.append(f'audit."{set_name}" = "audit{set_index}"')

    model_toml = write_head_model(directory)
    head_toml = model_toml.replace("models.head", f'models."{HEAD_MODEL}"')
    frozen_toml = model_toml.replace("models.head", f'models."{FROZEN_MODEL}"')
    frozen_toml = frozen_toml.replace('fit = "head"\nepochs = 6\nbatch_size = 32', 'fit = "none"')
    (directory / "custom.py").write_text(CUSTOM_DETECTOR_SOURCE)
    detectors_toml = '[detectors]\nuse = ["msp", "gen", "knn-distance", "typicality-mean", "custom:CustomDetector"]'
    return write_study(directory, "\n".join(data_lines), head_toml + frozen_toml + detectors_toml)


@pytest.fixture(scope="module")
def server(tmp_path_factory, browser):
    with serve_dashboard(write_long_names_study(tmp_path_factory.mktemp("long-names"))) as dashboard:
        yield dashboard


@pytest.fixture
def page(shared_browser_page):
    shared_browser_page.set_viewport_size(VIEWPORT)
    return shared_browser_page


def get_query_parameters(page):
    return parse_qs(urlsplit(page.url).query)


def find_problems(page, color_scheme, viewport):
    """Switch the loaded `page` to `color_scheme` and `viewport`, and return its illegible texts and errors."""
    page.emulate_media(color_scheme=color_scheme)
    page.set_viewport_size(viewport)
    expect(page.get_by_test_id("stApp")).to_have_css("color-scheme", color_scheme)
    page.wait_for_function(CHARTS_ARE_RESIZED_SCRIPT)
    page.evaluate("async () => { await document.fonts.ready; }")
    return page.evaluate(FIND_ILLEGIBLE_TEXT_SCRIPT) + page.locator(".notice.error:visible").all_inner_texts()


def test_pages_have_content_and_no_overlapping_or_clipped_text(page, server):
    parameters_by_title = {
        "Overview": {"metric": "FPR95 (ID positive)", "all": "true"},
        "UMAP Explorer": {"colour": "prediction", "detector": CUSTOM_DETECTOR},
        "ROC and precision-recall curves": {"curves": [CUSTOM_DETECTOR, "msp", "typicality-mean"]},
        "Detectors": {"one": CUSTOM_DETECTOR},
    }
    assert parameters_by_title.keys() < PAGE_PATHS.keys()
    appearances = [("light", VIEWPORT), ("dark", PHONE_VIEWPORT)]
    problems_by_view = {}
    for title, path in PAGE_PATHS.items():
        query = urlencode(parameters_by_title.get(title, {}), doseq=True)
        visit_page_in_session(page, server, f"{path}{'&' if '?' in path else '?'}{query}")
        expect(
            page.locator(CONTENT_SELECTOR).or_(page.get_by_text(re.compile(r"mong \d+ images"))).first
        ).to_be_visible()
        for color_scheme, viewport in appearances:
            if problems := find_problems(page, color_scheme, viewport):
                problems_by_view[title, color_scheme, viewport["width"]] = problems
            assert page.get_by_test_id("stMain").evaluate("main => main.scrollWidth <= main.clientWidth"), title
        appearances.reverse()  # The next page starts with the current appearance.
    assert not problems_by_view, "\n".join(f"{view}: {problems}" for view, problems in problems_by_view.items())


def test_find_illegible_text_detects_each_kind_of_problem(page, server):
    visit_page_in_session(page, server)
    initial_problems = set(page.evaluate(FIND_ILLEGIBLE_TEXT_SCRIPT))
    page.locator(".notice").first.evaluate("""(notice) => {
        const narrowStyle = "width: 30px; overflow: hidden; white-space: nowrap";
        notice.innerHTML = `<p style="height: 0; margin: 0">under</p><p>over</p>
            <p style="${narrowStyle}">truncated text</p>
            <p style="${narrowStyle}; text-overflow: ellipsis">without a title</p>
            <p style="${narrowStyle}; text-overflow: ellipsis" title="with a title">with a title</p>
            <input style="width: 30px; text-overflow: clip" value="input value">`;
    }""")
    wide_axis_title = " ".join(["wide"] * 99)
    update_chart_script = """async (plot, title) => {
        await Plotly.update(plot, {hovertext: null}, {"xaxis.title.text": title, "yaxis2.tickfont.size": 80});
    }"""
    locate_component(page, "chart", "intervals").evaluate(update_chart_script, wide_axis_title)

    problems = set(page.evaluate(FIND_ILLEGIBLE_TEXT_SCRIPT)) - initial_problems
    abbreviated_label = f"{CUSTOM_DETECTOR[:16]}…{CUSTOM_DETECTOR[-15:]}"
    clipped_texts = ["truncated text", "without a title", "input value", wide_axis_title, abbreviated_label]
    assert problems > {"overlapping: under and over", *(f"clipped: {text}" for text in clipped_texts)}
    assert any(problem.startswith("overlapping: 0.") for problem in problems)
    assert "clipped: with a title" not in problems


def test_unsupported_detector_shows_reason_and_stays_selected(page, server):
    reason = f'Detector "msp" cannot run on model "{FROZEN_MODEL}". It needs a classifier\'s logits or probabilities.'
    visit_page_in_session(page, server, "compare?one=msp&other=gen")
    select_option(page, "Model", FROZEN_MODEL)
    expect(page.locator(".notice.error")).to_contain_text(reason)
    wait_until_idle(page)
    expect(page.get_by_role("combobox", name="Detector").first).to_have_value("msp")
    assert get_query_parameters(page)["one"] == ["msp"]
    select_option(page, "Model", HEAD_MODEL)
    expect(page.get_by_text("gen: AUROC")).to_be_visible()

    visit_page_in_session(page, server, f"curves?curves=msp&curves=typicality-mean&model={FROZEN_MODEL}")
    expect(page.locator(".notice.warning").filter(has_not_text="Leak:")).to_have_text(reason)
    expect(locate_component(page, "chart", "roc").locator(".legendtext")).to_have_text(["typicality-mean †", "chance"])
    assert get_query_parameters(page)["curves"] == ["msp", "typicality-mean"]


def test_parameter_inputs_accept_lists_and_reject_invalid_values(page, server):
    expected_label = f"{CUSTOM_DETECTOR}(ranks=(2, 3))"
    ranks_input = page.get_by_label("ranks", exact=True)
    visit_page_in_session(page, server, f"compare?{urlencode({'one': CUSTOM_DETECTOR, 'other': 'gen'})}")
    submit_input(page.get_by_label("gamma", exact=True), "0")
    submit_input(ranks_input, "[2, 3]")
    expect(page.locator(".notice.info")).to_contain_text(expected_label)
    wait_until_idle(page)
    expect(page.locator(".notice.error")).to_have_count(0)
    first_row = pd.read_csv(download_file(page.get_by_role("button", name="CSV").first)).loc[0]
    assert first_row[["first", "second", "ood"]].tolist() == [expected_label, "gen", OOD_SET_NAMES[0]]

    invalid_query = urlencode({"flagged-by": CUSTOM_DETECTOR, f"flagged-by.{CUSTOM_DETECTOR}.ranks": "2, 3"})
    visit_page_in_session(page, server, f"audit?{invalid_query}")
    expect(page.locator(".notice.error")).to_contain_text("ranks is '2, 3'")
    page.get_by_role("button", name="Flags").click()
    submit_input(ranks_input, "[2, 3]")
    expect(page.locator(".flag-settings")).to_contain_text(expected_label)
