"""Files that release 0.1.0 (commit 757a566) stored still open, and the programs in its manual still run.

That release made `written/` by running `write.py`: two studies, their weights and verdicts, and the scores and audits
that it exported. `manual.txt` has its manual's code blocks. Neither may be made again by a later version.
"""

import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from oodscope import analysis, load_guard, open_study
from oodscope.config.schema import parse_study
from oodscope_dashboard import figures
from oodscope_dashboard.report import write_report
from support.factories import write_shapes
from support.manual import run_code_blocks

RELEASED_DIRECTORY = Path(__file__).parent
FIXTURE_DIRECTORY = RELEASED_DIRECTORY / "written"
for_each_study = pytest.mark.parametrize("name", ["fits", "held-out"])


def copy_released_study(name, directory):
    """Copy the study `name` and its saved directory into `directory`, and return the path of its study file."""
    shutil.copytree(FIXTURE_DIRECTORY, directory, dirs_exist_ok=True)
    (directory / f"{name}-saved").rename(directory / f"{name}.saved")
    return directory / f"{name}.toml"


def read_weights_files(saved_directory):
    return {path.name: path.read_bytes() for path in saved_directory.glob("weights/*.safetensors")}


def assert_csv_matches_fixture(text, file):
    actual, expected = (
        pd.read_csv(source, keep_default_na=False) for source in (io.StringIO(text), FIXTURE_DIRECTORY / file)
    )
    if "p_value" in expected:  # another CPU may round a score past that of one of the 24 ID images
        assert actual["p_value"].tolist() == pytest.approx(expected.pop("p_value").tolist(), abs=1.5 / 25)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-3, atol=1e-5)


@for_each_study
def test_stored_weights_reproduce_exported_scores_without_training(tmp_path, name):
    study = copy_released_study(name, tmp_path)
    scores = open_study(study).scores()
    before, after = (
        read_weights_files(FIXTURE_DIRECTORY / f"{name}-saved"),
        read_weights_files(study.with_suffix(".saved")),
    )
    assert len(before) == scores["model"].nunique()
    assert [file for file in before if after.get(file) != before[file]] == []
    # Weights on a user's function gain a copy, under a name that ignores the function's comments.
    copies = before.values() if name == "fits" else ()
    assert [file for file in after if file not in before and after[file] not in copies] == []
    assert_csv_matches_fixture(scores.to_csv(index=False), f"{name}-scores.csv")


@for_each_study
def test_audit_contains_stored_verdicts_and_notes(tmp_path, cli, name):
    process = cli("audit", copy_released_study(name, tmp_path), "--detector", "knn-combined", "--format", "csv")
    assert process.returncode == 0, process.stderr
    audit = pd.read_csv(io.StringIO(process.stdout), keep_default_na=False).sort_values("row")
    assert audit[["verdict", "note"]].head(6).to_numpy().tolist() == [
        ["ood", ""],
        ["ood", ""],
        ["id", 'Größe, "猫" ✓'],  # replaced an earlier verdict
        ["unsure", "ask again"],  # a later verdict was undone
        ["", ""],  # its only verdict was undone
        ["", ""],
    ]
    assert_csv_matches_fixture(process.stdout, f"{name}-audit.csv")


def test_format_1_guard_reproduces_audit_scores():
    """`guard-1` was saved from the held-out study by the first version that had guards."""
    expected = pd.read_csv(FIXTURE_DIRECTORY / "held-out-audit.csv", dtype={"prediction": str}).sort_values("row")
    actual = load_guard(RELEASED_DIRECTORY / "guard-1").check(np.load(FIXTURE_DIRECTORY / "novel.npz")["images"])
    assert actual["score"].tolist() == pytest.approx(expected["score"].tolist(), rel=1e-3)
    assert actual["p_value"].tolist() == pytest.approx(expected["p_value"].tolist(), abs=1.5 / 25)
    assert actual["prediction"].tolist() == expected["prediction"].tolist()


def read_released_code_blocks(page):
    text = (RELEASED_DIRECTORY / "manual.txt").read_text("utf-8").split(f"\n=== {page}\n")[1].split("\n=== ")[0]
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_research_page_writes_latex_table_and_paired_test(tmp_path, capfd):
    run_code_blocks(read_released_code_blocks("docs/research.md"), tmp_path)
    rows = dict(re.findall(r"^given & novel & (\S+) & \D*(0\.\d+)", (tmp_path / "table.tex").read_text(), re.MULTILINE))
    assert set(rows) == {"msp", "knn-distance", r"typicality$^\dagger$", "margin(weight=0.05)", "spread"}
    assert float(rows["margin(weight=0.05)"]) > 0.8
    assert "auroc" in capfd.readouterr().out


def test_python_page_runs(image_study, monkeypatch):
    monkeypatch.chdir(image_study.parent)
    study, arrays = {}, {}
    for (_, code), namespace in zip(read_released_code_blocks("docs/python.md"), (study, arrays), strict=True):
        exec(code, namespace)
    assert len(study["roc"].data) == 3
    assert len(study["flags"]) == 33
    assert set(study["ranking"]["detector"]) == set(study["table"]["detector"]) <= set(study["scores"].columns)
    assert sum(len(trace.x) for trace in study["image_map"].data) == len(study["pool"].images)
    assert arrays["found"][100:].mean() > arrays["found"][:100].mean()


@pytest.mark.slow
def test_every_documented_analysis_and_figure_function_runs(image_study, tmp_path):
    for source_name, target_name in (
        ("train/=1+1/2-000.png", "id/=1+1/2-000.png"),
        ("id/=1+1/2-001.png", "incoming/0-000.png"),
    ):
        shutil.copy(image_study.parent / source_name, image_study.parent / target_name)
    results = open_study(image_study)
    results.run()
    results.export(tmp_path / "scores.csv")
    assert len(pd.read_csv(tmp_path / "scores.csv")) == len(results.scores())
    write_report(results, tmp_path / "report.html")
    assert "knn-distance" in (tmp_path / "report.html").read_text("utf-8")
    assert len(results.audit(image_study.parent / "novel" / "cross")) == 40

    pool, pair = results.pool("novel", model="small", seed=0), ("msp", "knn-distance")
    assert pool.images["set"].to_dict() == dict(enumerate(["id"] * 120 + ["novel"] * 80))
    assert set(pair) < set(analysis.metrics_by_seed(results)["detector"])
    assert {"difference", "low", "high", "p_value"} <= set(analysis.paired_test(pool, *pair).columns)
    assert analysis.mistaken_for(pool, "msp", "cross")["images"].sum() == 40
    outcome = analysis.at_threshold(pool, "msp", 0.9)
    assert outcome.counts.sum(axis=1).tolist() == [120, 80]
    assert (len(outcome.false_alarms), len(outcome.misses)) == (12, 80 - outcome.caught)
    check = analysis.data_check(results)
    assert (len(check.sets), len(check.skipped)) == (4, 0)
    assert set(check.duplicates["set"]) == {"id", "incoming"}
    assert check.findings

    curves, terms = analysis.curves(pool, pair), analysis.deviations(pool, 150)
    created_figures = [
        figures.metric_grid(results.table()),
        figures.model_comparison(results.table()),
        figures.intervals(analysis.intervals(pool, "auroc")),
        figures.roc(curves),
        figures.precision_recall(curves),
        figures.histogram(analysis.histogram(pool, "msp")),
        figures.k_sensitivity(analysis.k_sensitivity(results, "novel")),
        figures.purity(analysis.purity(results)),
        figures.purity_distribution(analysis.purity_by_image(pool, 5)),
        figures.rarity(analysis.rarity(pool, pair)),
        figures.purity_by_share(analysis.purity_by_share(pool)),
        figures.disagreement(analysis.disagreement(pool, *pair), *pair),
        figures.correlations(analysis.rank_correlations(pool)),
        figures.class_ranking(analysis.class_metrics(pool, "msp")),
        figures.deviations_by_direction(terms.by_direction),
        figures.deviations_by_member(terms.by_member),
        figures.training_curves(analysis.training_curves(results)),
    ]
    for subject in (analysis.Subject.in_pool(pool, 150), analysis.Subject.of_picture(pool, Image.new("RGB", (24, 24)))):
        assert len(subject.training_neighbors(5)) == len(subject.pool_neighbors(5)) == 5
        created_figures += [figures.percentiles(subject.percentiles()), figures.distances(subject.distances())]
    assert [
        index for index, figure in enumerate(created_figures) if not any(len(trace.x) for trace in figure.data)
    ] == []


@pytest.mark.slow
def test_auditing_page_ranks_outliers_first(tmp_path, capfd, shared_cache):
    write_shapes(tmp_path / "known", {"round": 0, "square": 1}, 110, 0)
    write_shapes(tmp_path / "incoming", {"": 0}, 20, 1)
    write_shapes(tmp_path / "incoming", {"": 5}, 3, 1)
    run_code_blocks(read_released_code_blocks("docs/auditing.md"), tmp_path)
    flags = pd.read_csv(tmp_path / "flags.csv")
    assert " ".join(flags.columns) == "set row image score p_value flagged prediction verdict note"
    assert (flags["image"].str.startswith("5-") & flags["flagged"]).head(3).all()
    assert capfd.readouterr().out.count(".png") == 23


@pytest.mark.slow
def test_readme_commands_produce_table_and_audit(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(tmp_path / "pets", {"round": 0, "square": 1}, 20, 0)
    write_shapes(tmp_path / "wildlife", {"": 5}, 5, 1)
    write_shapes(tmp_path / "incoming", {"": 4}, 3, 2)
    new, _show, table, audit = (
        line.split("#")[0].split()[1:] for line in read_released_code_blocks("README.md")[-1][1].splitlines()
    )
    assert cli(*new).returncode == 0
    assert re.search(r"wildlife +knn-distance +[01]\.\d", cli(*table).stdout)
    assert cli(*audit).stdout.count(".png") == 3


@pytest.mark.parametrize(
    ("page", "models"), [("docs/study.md", ["dino", "theirs"]), ("docs/training.md", ["mine"]), ("docs/scale.md", [])]
)
def test_study_files_in_the_manual_parse(tmp_path, page, models):
    (code,) = (code for language, code in read_released_code_blocks(page) if language == "toml")
    assert list(parse_study(code, tmp_path / "study.toml").models) == models
