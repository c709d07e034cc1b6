"""Files that commit 5cbd318 stored open without retraining, and the programs in its manual run unchanged.

The scripts in `5cbd318/` wrote the fixtures there. A later version must never write them again.
"""

import inspect
import json
import pkgutil
import re
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from oodscope import load_guard, open_study
from oodscope.config.schema import parse_study
from support.manual import run_code_blocks

FIXTURE_DIRECTORY = Path(__file__).with_name("5cbd318")
SIGNATURES = json.loads((FIXTURE_DIRECTORY / "signatures.json").read_text("utf-8"))
GUARD_DETECTORS = """
    fused energy entropy fdbd gen isolation-forest kl-matching knn-combined knn-distance knn-distpred knn-plus
    knn-prediction mahalanobis mahalanobis-plus max-logit msp nnguide odin patch-knn react rmd ssd-plus vim
"""


def extract_archive(name, directory):
    with tarfile.open(FIXTURE_DIRECTORY / name) as archive:
        archive.extractall(directory)
    return directory


def read_code_blocks(page):
    manual = (FIXTURE_DIRECTORY / "manual.txt").read_text("utf-8")
    page_text = manual.split(f"\n=== {page}\n")[1].split("\n=== ")[0]
    return re.findall(r"^```(\w+)\n(.*?)^```", page_text, re.MULTILINE | re.DOTALL)


def assert_guard_matches_export(guard_directory, image_directory, tolerance):
    guard = load_guard(guard_directory, trust_code=True)
    actual = guard.check(sorted(image_directory.glob("*.png")))
    expected = pd.read_csv(guard_directory.with_suffix(".csv"))
    assert actual["score"].tolist() == pytest.approx(expected["score"].tolist(), rel=tolerance, abs=tolerance)
    # Another processor may round a score past that of one calibration image, in a stratum of 25.
    assert actual["p_value"].tolist() == pytest.approx(expected["p_value"].tolist(), abs=1.5 / 26)
    assert actual["prediction"].tolist() == expected["prediction"].tolist()


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    return extract_archive("studies.tar.xz", tmp_path_factory.mktemp("stored"))


@pytest.mark.parametrize("detector_name", GUARD_DETECTORS.split())
def test_stored_guard_returns_its_exported_scores(stored_directory, detector_name):
    assert_guard_matches_export(stored_directory / "guards" / detector_name, stored_directory / "incoming", 1e-3)


def test_stored_int8_guard_returns_its_exported_scores(stored_directory, tmp_path):
    extract_archive("int8-guard.tar.xz", tmp_path)
    assert_guard_matches_export(tmp_path / "guards" / "int8", stored_directory / "incoming", 1e-3)


@pytest.mark.parametrize("study_name", ["own-id", "held-out"])
def test_stored_additions_hold_out_and_verdicts_open_without_retraining(
    stored_directory, tmp_path, operation_counts, study_name
):
    shutil.copytree(stored_directory, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("guards"))
    results = open_study(tmp_path / f"{study_name}.toml")
    for frame, file_name in ((results.scores(), "scores"), (results.audit(), "audit")):
        frame.to_csv(tmp_path / "actual.csv", index=False)
        actual = pd.read_csv(tmp_path / "actual.csv")
        expected = pd.read_csv(tmp_path / f"{study_name}-{file_name}.csv")
        if file_name == "audit":
            # Calibration images of an added class are now weighted, which moves a p-value by a few ranks of about 50.
            assert actual.pop("p_value").tolist() == pytest.approx(expected.pop("p_value").tolist(), abs=0.06)
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-3)
    # The wording may change, but not the counts that `added.json` recorded before the refit.
    expected_summary = (tmp_path / f"{study_name}-changes.txt").read_text("utf-8")
    assert re.findall(r"\d+", " ".join(results.what_changed())) == re.findall(r"\d+", expected_summary)
    assert operation_counts["trained"] == 0


@pytest.mark.parametrize("name", SIGNATURES)
def test_documented_callable_keeps_its_parameter_names_and_order(name):
    expected = SIGNATURES[name].split()
    actual = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
    assert actual[: len(expected)] == expected


@pytest.mark.slow
def test_research_page_runs(tmp_path, capfd):
    run_code_blocks(read_code_blocks("docs/research.md"), tmp_path)
    assert "margin(weight=0.05)" in (tmp_path / "table.tex").read_text()
    assert "short" in capfd.readouterr().out


def test_python_page_runs(image_study, monkeypatch):
    monkeypatch.chdir(image_study.parent)
    namespace = {}
    for _, code in read_code_blocks("docs/python.md"):
        exec(code, namespace)
    assert len(namespace["to_review"]) == len(namespace["flags"]) == 33
    assert namespace["found"][100:].mean() > namespace["found"][:100].mean()


def test_guard_page_runs(image_study, cli, monkeypatch):
    monkeypatch.chdir(image_study.parent)
    shutil.copy("incoming/0-000.png", "photo.png")
    (_, command), (_, code) = read_code_blocks("docs/guard.md")
    assert cli(*command.split()[1:]).returncode == 0
    namespace = {}
    exec(code, namespace)
    assert namespace["found"]["flagged"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("page", "block_index", "model_names"),
    [
        ("docs/study.md", 0, ["dino", "theirs"]),
        ("docs/training.md", 0, ["mine"]),
        ("docs/training.md", 1, ["clip"]),
        ("docs/paper.md", 1, ["mine"]),
        ("docs/scale.md", 0, []),
    ],
)
def test_study_files_in_the_manual_parse(tmp_path, page, block_index, model_names):
    _, text = read_code_blocks(page)[block_index]
    assert list(parse_study(text, tmp_path / "study.toml").models) == model_names
