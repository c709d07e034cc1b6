"""What the pages display, without a browser."""

import html
import json
import re

import numpy as np
import pytest

from benchmarks.support.dashboard_driver import PAGE_PATHS
from benchmarks.support.synthetic_data import write_blobs
from oodscope import open_study
from oodscope_dashboard import app
from oodscope_dashboard.report import render_report
from support.factories import replace_in_study, write_outputs_study, write_protocol_study, write_seeds_study
from support.headless_dashboard import HeadlessSession
from support.headless_pages import (
    click_button,
    download_csv,
    get_html_text,
    get_legend_names,
    get_tile_locations,
    get_traces,
    read_metric_table,
    set_widget,
)

pytestmark = pytest.mark.slow

INDUCTIVE_LABELS = ["msp", "energy", "max-logit", "knn-distance", "knn-plus", "nnguide", "rmd"]
DETECTORS_TOML = f"[detectors]\nuse = {[*INDUCTIVE_LABELS, 'typicality', 'typicality-mean']}"
PRESET_TOML = 'preset = "openood"\nuse = ["msp", "react", "knn", "typicality"]'
TUNED_LABEL = "react(fit_on=tune, tuned)"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    study = write_outputs_study(tmp_path_factory.mktemp("content"), DETECTORS_TOML)
    return open_study(replace_in_study(study, 'ood.far = "far.npz"', 'ood.far = "far.npz"\nood.mixed = "incoming.npz"'))


@pytest.fixture(scope="module")
def preset_results(tmp_path_factory):
    return open_study(write_protocol_study(tmp_path_factory.mktemp("preset"), PRESET_TOML, seeds=(0, 1)))


def read_intervals(trace):
    """Return the name, value and marker symbol of each row of an intervals chart."""
    names = [name.removesuffix(" †") for name in trace["y"]]
    return list(zip(names, trace["x"], trace["marker"]["symbol"], strict=True))


def test_menu_has_at_most_ten_pages_and_names_the_standard_analyses():
    menu_text = " ".join(view.TITLE for view in app.VIEWS)
    assert len(app.VIEWS) <= 10
    for term in ("UMAP", "ROC and PR", "K sensitivity", "neighbour purity"):
        assert term in menu_text


@pytest.mark.parametrize("title", PAGE_PATHS)
def test_page_renders_for_study_of_outputs(results, title):
    session = HeadlessSession(results).open_url(PAGE_PATHS[title] or "overview")
    if title == "Try an image":
        assert "cannot score new images" in session.get_notices("error")[0]
        return
    if title == "Without an OOD set":
        assert "were trained on every class" in click_button(session, "Rank the detectors").get_notices("error")[0]
        return
    assert session.get_notices("error") == []
    assert session.downloads or set(session.component_data) > {"frame"} or "mong " in get_html_text(session)


def test_overview_displays_best_detectors_and_the_rest_on_request(results):
    aurocs = results.table().pivot(index="detector", columns="ood", values="auroc")
    means = aurocs.mean(axis=1)
    inductive_means = means[INDUCTIVE_LABELS].sort_values(ascending=False)
    session = HeadlessSession(results).open_url("overview")
    assert f"({inductive_means.iloc[0]:.3f})" in session.get_notices("answer")[0]
    table = read_metric_table(session)
    assert table["Mean"].tolist()[:5] == [f"{mean:.3f}" for mean in inductive_means[:5]]
    assert table.index[5:].tolist() == [f"{means.drop(INDUCTIVE_LABELS).idxmax()} †"]
    assert len(get_traces(session, "intervals")[0]["y"]) == 6

    table = read_metric_table(set_widget(session, "toggle", "all", True))
    table.index = table.index.str.removesuffix(" †")
    assert table[["far", "mixed"]].to_dict() == aurocs.map("{:.3f}".format).to_dict()
    assert len(get_traces(session, "intervals")[0]["y"]) == len(aurocs)


def test_only_the_open_section_is_rendered(results):
    session = HeadlessSession(results).open_url("neighbors?section=Neighbour purity&k=3")
    assert {"purity-by-k", "k-auroc", "rarity"} & set(session.component_data) == {"purity-by-k"}


def test_purity_lists_least_pure_images_and_exports_its_settings(results):
    pool = results.pool("mixed")
    id_count = len(pool.id_set)
    ood_fractions = pool.is_target[pool.find_neighbors()[:id_count, :3]].mean(axis=1)
    expected_indices = np.argsort(-ood_fractions, kind="stable")[:14]
    session = HeadlessSession(results).open_url("neighbors?section=Neighbour purity&k=3&pool=mixed")
    assert get_tile_locations(session, "impure-id") == [("id", index) for index in expected_indices]
    settings = download_csv(session, "purity.csv")[["OOD set", "k", "model"]]
    assert settings.to_numpy().tolist() == [[name, 3, pool.run.name] for name in ("far", "mixed")]


@pytest.mark.parametrize(
    ("url", "key", "chart_name"),
    [
        ("curves?", "curves", "roc"),
        ("curves?section=Risk–coverage&", "curves", "risk-coverage"),
        ("neighbors?", "with-k", "k-auroc"),
        ("neighbors?section=Rare OOD&", "thinned", "rarity"),
    ],
)
def test_selecting_detector_adds_its_curve(results, url, key, chart_name):
    session = HeadlessSession(results).open_url(f"{url}{key}=knn-distance")
    assert "nnguide" not in get_legend_names(session, chart_name)
    set_widget(session, "multiselect", key, ["knn-distance", "nnguide"])
    assert get_legend_names(session, chart_name)[:2] == ["knn-distance", "nnguide"]


def test_risk_coverage_reports_highest_threshold_that_reaches_target_accuracy(preset_results):
    pool = preset_results.pool("a", "m")
    scores = pool.scores("msp")
    is_correct = (pool.images["label"] == pool.images["prediction"]).to_numpy() & ~pool.is_target
    expected = max(score for score in scores if is_correct[scores <= score].mean() >= 0.8)
    session = HeadlessSession(preset_results).open_url("curves?section=Risk–coverage&model=m&curves=msp&accuracy=80")
    row = download_csv(session, "accuracy-thresholds.csv").iloc[0]
    assert row["threshold"] == pytest.approx(expected, rel=1e-4)
    assert f"{(scores <= expected).mean():.0%} of images" in session.get_notices("info")[0]


def test_models_section_explains_missing_accuracy(tmp_path):
    session = HeadlessSession(open_study(write_seeds_study(tmp_path))).open_url("compare?section=Models&model=m")
    assert any("Accuracy requires a classifier" in caption.value for caption in session.app_test.caption)


def test_parameter_input_changes_compared_detector(results):
    session = HeadlessSession(results).open_url("compare?one=knn-plus&other=msp")
    set_widget(session, "number_input", "one.knn-plus.group", 5)
    assert "knn-plus(group=5)" in session.get_notices("info")[0]
    assert sum("Transductive" in warning for warning in session.get_notices("warning")) == 1


def test_tables_have_readable_headings_and_formatted_p_values(preset_results):
    session = HeadlessSession(preset_results).open_url("overview?model=m")
    headings = [heading for table in session.app_test.dataframe for heading in table.value]
    assert {"Tuned parameters", "OOD set", "AUROC, SD", "Full-spectrum AUROC"} < set(headings)
    assert [heading for heading in headings if "_" in heading or heading.islower()] == []

    p_values = session.open_url("compare?model=m").app_test.dataframe[0].value["p-value, corrected"]
    assert p_values.str.fullmatch(r"< 0\.001|(?!0\.000)\d\.\d{3}").all()


@pytest.mark.parametrize("url_value", [TUNED_LABEL, "ReAct"])
def test_detector_with_title_is_selected_by_label_or_title(preset_results, url_value):
    session = HeadlessSession(preset_results).open_url(f"compare?model=m&one={url_value}&other=msp")
    (comparison,) = session.get_notices("info")
    assert re.search(r"ReAct (and|beats|trails) MSP", comparison)
    assert "Holm's correction for 3 comparisons" in comparison


def test_detector_has_its_title_on_every_page_and_in_the_report(preset_results):
    query = f"model=m&curves={TUNED_LABEL}&thinned={TUNED_LABEL}&one={TUNED_LABEL}"
    sections = ["curves?section=Risk–coverage&", "neighbors?section=Rare OOD&", "compare?section=Models&"]
    for url in ["overview?", "curves?", "compare?", *sections]:
        session = HeadlessSession(preset_results).open_url(url + query)
        tables = [table.value.to_csv() for table in session.app_test.dataframe]
        displayed_text = " ".join([get_html_text(session), json.dumps(session.component_data), *tables])
        assert "ReAct" in displayed_text, url
        assert "react(" not in displayed_text, url
    report_body = render_report(preset_results).partition("<body>")[2].partition("<details>")[0]
    assert "ReAct" in report_body
    assert "react(" not in report_body


def test_overview_displays_group_means_and_tuned_parameters(preset_results):
    aurocs = preset_results.table("m").set_index(["detector", "ood"])["auroc"]
    session = HeadlessSession(preset_results).open_url("overview?model=m")
    table = read_metric_table(session)
    assert table.columns.tolist() == ["Mean", "a", "b", "near, mean", "c", "far, mean"]
    assert table.index[-1] == "typicality †"
    assert table.loc["MSP", "near, mean"] == f"{aurocs['msp'][['a', 'b']].mean():.3f}"
    assert table.loc["MSP", "Mean"] == f"{aurocs['msp'][['a', 'b', 'c']].mean():.3f}"
    assert preset_results.describe_group_leaders("m")[0] in session.get_notices("plain")
    assert session.app_test.expander[0].label.startswith("Parameters chosen on the tuning sets")


@pytest.mark.parametrize("path", ["audit", "review", "verdicts"])
def test_flag_detector_and_rate_are_displayed_outside_their_popover(results, path):
    session = HeadlessSession(results).open_url(f"{path}?flagged-by=msp&rate=20&rule=false discovery rate")
    (popover, *_) = session.app_test.get("popover")
    assert not any("flag-settings" in element.proto.body for element in popover.get("html"))
    assert "msp false discovery rate 20%" in get_html_text(session)


def test_overview_compare_page_and_report_agree_on_auroc_and_ties(tmp_path):
    results = open_study(write_seeds_study(tmp_path))
    mean_aurocs = results.table("m").set_index("detector")["auroc"]
    session = HeadlessSession(results).open_url("overview?model=m")
    rows = read_intervals(get_traces(session, "intervals")[0])
    assert {label: auroc for label, auroc, _ in rows} == pytest.approx(mean_aurocs.to_dict())
    best_label = rows[0][0]
    for label, _, symbol in rows[1:]:
        session = HeadlessSession(results).open_url(f"compare?model=m&one={best_label}&other={label}")
        (comparison,) = session.get_notices("info")
        difference = mean_aurocs[best_label] - mean_aurocs[label]
        assert ("do not differ significantly" if symbol == "diamond" else f"by {difference:.3f} AUROC") in comparison
        assert "Holm's correction for 2 comparisons" in comparison

    report_section = render_report(results).partition("<h2>m against far</h2>")[2]
    figure_json = html.unescape(re.search('data-figure="([^"]*)"', report_section)[1])
    assert read_intervals(json.loads(figure_json)["data"][0]) == rows


def test_page_reports_approximate_neighbor_search(results, tmp_path):
    def has_approximation_caption(study_results):
        session = HeadlessSession(study_results).open_url("curves?curves=knn-distance")
        return any("Neighbours may be approximate" in caption.value for caption in session.app_test.caption)

    write_blobs(tmp_path, train=251_000, queries=8200, width=16, classes=101)
    large_results = open_study(tmp_path / "three.toml")
    large_results.run(pages=False)
    assert has_approximation_caption(large_results)
    assert not has_approximation_caption(results)
