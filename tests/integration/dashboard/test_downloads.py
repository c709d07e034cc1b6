"""Each download has the same settings, results and warnings as its page."""

import html
import io
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from oodscope import open_study
from oodscope_dashboard.report import render_report
from support.factories import replace_in_study, write_outputs_study, write_protocol_study
from support.headless_dashboard import HeadlessSession

TUNING_LEAK_PATTERN = re.compile(r"Leak: 90 of the 90 images")


def read_csv(text):
    return pd.read_csv(io.StringIO(text))


def write_metric_conflict_study(directory, is_grouped):
    """Write a study whose best detector differs between AUROC and AUPR. Return its path and the best AUPR."""
    study = write_outputs_study(directory)
    id_scores = np.linspace(0, 1, 120)
    scores_by_detector = {
        "high-auroc": np.r_[id_scores, np.linspace(0.7, 0.9, 120)],
        "high-aupr": np.r_[id_scores, np.full(80, 2.0), np.full(40, -1.0)],
    }
    labels = np.repeat([0, 1], 120)
    aurocs = {name: roc_auc_score(labels, scores) for name, scores in scores_by_detector.items()}
    auprs = {name: average_precision_score(labels, scores) for name, scores in scores_by_detector.items()}
    assert aurocs["high-auroc"] > aurocs["high-aupr"]
    assert auprs["high-aupr"] > auprs["high-auroc"]
    for name, scores in scores_by_detector.items():
        columns = {"set": np.repeat(["id", "far"], 120), "row": np.tile(np.arange(120), 2), "score": scores}
        pd.DataFrame(columns).to_csv(directory / f"{name}-0.csv", index=False)
    detectors = ", ".join(f'{{ name = "{name}", scores = "{name}-{{seed}}.csv" }}' for name in scores_by_detector)
    replace_in_study(study, 'audit.incoming = "incoming.npz"', f"[detectors]\nuse = [{detectors}]")
    if is_grouped:
        replace_in_study(study, '"far.npz"', '{ path = "far.npz", group = "all" }')
    return study, auprs["high-aupr"]


@pytest.fixture(scope="module")
def leaky_results(tmp_path_factory):
    detectors = 'preset = "openood"\nuse = ["msp", "knn"]'
    study = write_protocol_study(tmp_path_factory.mktemp("leak"), detectors, seeds=(0,))
    return open_study(replace_in_study(study, '"tune-ood0.npz"', '"a0.npz"'))


@pytest.mark.parametrize("is_grouped", [True, False])
def test_overview_downloads_rank_by_selected_metric(tmp_path, is_grouped):
    study, expected_aupr = write_metric_conflict_study(tmp_path, is_grouped)
    session = HeadlessSession(open_study(study)).open_url("overview?metric=AUPR")
    assert session.get_notices("answer")[0].startswith("Best AUPR on average: high-aupr")

    assert read_csv(session.download_file("metrics.csv"))["detector"][0] == "high-aupr"
    expected_cell = f"{100 * expected_aupr:.2f}" if is_grouped else f"{expected_aupr:.3f}"
    latex = session.download_file("metrics.tex")
    assert "AUPR" in latex
    assert rf"\textbf{{{expected_cell}}}" in latex
    assert f"**{expected_cell}**" in session.download_file("metrics.md")


@pytest.mark.parametrize(
    "path", ["overview", "compare", "compare?section=Models", "neighbors", "neighbors?section=Rare OOD"]
)
def test_tuning_leak_warning_is_on_page_and_in_every_download(leaky_results, path):
    session = HeadlessSession(leaky_results).open_url(path)
    assert session.get_notices("error") == []
    assert len(session.downloads) >= 3
    for file_name in session.downloads:
        assert TUNING_LEAK_PATTERN.search(session.download_file(file_name)), file_name
    assert TUNING_LEAK_PATTERN.search(" ".join(session.get_notices("warning")))


def test_tuning_leak_warning_is_passed_to_saved_figures(leaky_results):
    session = HeadlessSession(leaky_results).open_url("curves")
    assert TUNING_LEAK_PATTERN.search(session.component_data["roc"]["warning"])


def test_tuning_leak_warning_is_in_report_once(leaky_results):
    assert len(TUNING_LEAK_PATTERN.findall(render_report(leaky_results))) == 1


def test_overview_downloads_repeat_data_check_warnings(tmp_path):
    study = replace_in_study(write_outputs_study(tmp_path, '[detectors]\nuse = ["msp"]'), '"id.npz"', '"train.npz"')
    session = HeadlessSession(open_study(study)).open_url("overview")
    page_warnings = session.get_notices("warning")
    assert any("Leak" in warning for warning in page_warnings)
    latex = session.download_file("metrics.tex")
    assert all(warning in latex for warning in page_warnings)


@pytest.mark.parametrize("rule", ["false-alarm rate", "false discovery rate"])
def test_verdicts_report_uses_selected_detector_and_rate(tmp_path, rule):
    study = replace_in_study(write_outputs_study(tmp_path, '[detectors]\nuse = ["msp"]'), 'ood.far = "far.npz"', "")
    session = HeadlessSession(open_study(study)).open_url(f"verdicts?flagged-by=msp&rate=30&rule={rule}")
    (summary,) = session.get_notices("info")
    assert summary.startswith("msp: ")
    assert f"{rule} of 30%" in summary

    flag_count = read_csv(session.download_file("audit.csv"))["flagged"].sum()
    report = html.unescape(session.download_file("report.html"))
    assert summary in report
    assert f"0 of {flag_count} flags are reviewed" in report
