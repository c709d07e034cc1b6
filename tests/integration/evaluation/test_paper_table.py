"""The study in examples/paper, from its preparation script to a compiled table and a provenance record."""

import hashlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from oodscope import Detector, Need, load_guard, open_study
from oodscope.display.formats import _LATEX_ESCAPES, escape_latex

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def example_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    for file_name in ("network.py", "prepare.py", "study.toml", "paper.tex"):
        shutil.copy(REPOSITORY_ROOT / "examples/paper" / file_name, directory)
    subprocess.run([sys.executable, "prepare.py"], cwd=directory, check=True)
    return directory / "study.toml"


def get_checkpoint_path(study_path, seed):
    return study_path.parent / f"checkpoints/s{seed}/best.pth"


def load_network(study_path, seed):
    network_module = runpy.run_path(str(study_path.with_name("network.py")))
    network = network_module["build"]()
    network.load_state_dict(torch.load(get_checkpoint_path(study_path, seed)))
    return network.eval()


def load_pixels(study_path, dataset_name):
    return np.load(study_path.parent / f"datasets/{dataset_name}.npz")["images"]


def load_inputs(study_path, dataset_name):
    """Return the dataset's images as the network's input, shape (n_images, 3, 8, 8)."""
    grayscale = torch.tensor(load_pixels(study_path, dataset_name) / 255).float()
    return grayscale[:, None].repeat(1, 3, 1, 1)


def split_markdown_row(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


@pytest.mark.slow
def test_table_writes_compilable_latex_bibliography_and_provenance_record(cli, example_study, monkeypatch):
    monkeypatch.chdir(example_study.parent)
    options = "--layout", "paper", "--format", "latex", "--record", "record.json", "--bibtex", "detectors.bib"
    table = cli("table", example_study, *options).stdout
    rows_by_detector = {line.partition(" & ")[0]: line for line in table.splitlines() if r"\pm" in line}
    assert len(rows_by_detector) == 16
    column_counts = {len(re.split(r"(?<!\\)&", row)) for row in rows_by_detector.values()}
    assert column_counts == {1 + 6 * 3 + 2}
    assert table.count("chose, seed by seed") == 7

    record = json.loads(Path("record.json").read_text("utf-8"))
    assert record["versions"]["torch"] == torch.__version__.partition("+")[0]
    for run in record["runs"]:
        checkpoint = get_checkpoint_path(example_study, run["seed"]).read_bytes()
        assert hashlib.sha256(checkpoint).hexdigest().startswith(run["weights"])
        react = run["detectors"]["react(fit_on=tune, tuned)"]
        best_trial = max(react["trials"], key=lambda trial: round(trial["auroc"], 9))
        assert react["chosen"] == best_trial["parameters"]
        assert run["precision"] == "float32"
    assert len({set_record["hash"] for set_record in record["sets"].values()}) == 9

    if not shutil.which("pdflatex") and os.environ.get("CI") != "true":
        pytest.skip("pdflatex is not installed, so the table cannot be compiled.")
    special_characters = escape_latex("".join(_LATEX_ESCAPES) + "éü±×–'")
    Path("table.tex").write_text(table + special_characters, "utf-8")
    latex_command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    for command in (latex_command, ["bibtex", "paper"], latex_command):
        completed = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert completed.returncode == 0, completed.stdout
    assert Path("paper.bbl").read_text("utf-8").count(r"\bibitem") == 15  # MLS and KLM cite the same paper.


@pytest.mark.slow
def test_paper_layout_shows_selected_columns_in_percent_with_best_in_bold(cli, example_study):
    column_options = "--metrics", "fpr95,accuracy", "--set", "near", "--set", "#8"
    markdown = cli("table", example_study, "--layout", "paper", "--format", "markdown", *column_options).stdout
    header, _, *rows = map(split_markdown_row, markdown.partition("\n\n")[0].splitlines())
    assert header == ["Detector", "near (mean) FPR95 ↓", r"\#8 FPR95 ↓", "ID accuracy ↑"]

    cells_by_detector = {row[0]: row[1] for row in rows}
    metrics = open_study(example_study).table().query("ood == 'near' and not uses_pool").set_index("title")
    mean, std = metrics.loc["MSP", ["fpr95", "fpr95_sd"]]
    assert cells_by_detector["MSP"].replace("*", "") == f"{100 * mean:.2f} ± {100 * std:.2f}"
    bold_values = {float(cell.split("**")[1]) for cell in cells_by_detector.values() if "**" in cell}
    assert bold_values == {round(100 * metrics["fpr95"].min(), 2)}
    assert 'Did you mean "fpr95"' in cli("table", example_study, "--layout", "paper", "--metrics", "fpr").stderr


@pytest.mark.slow
def test_bibtex_option_overwrites_only_generated_bibliography(cli, example_study, tmp_path):
    user_path = tmp_path / "references.bib"
    user_path.write_text("@book{user,}")
    assert "was not overwritten" in cli("table", example_study, "--bibtex", user_path).stderr
    assert user_path.read_text() == "@book{user,}"
    for _ in range(2):
        assert cli("table", example_study, "--bibtex", tmp_path / "generated.bib").returncode == 0


@pytest.mark.slow
def test_each_seed_uses_its_checkpoint_and_guard_keeps_its_tuned_parameters(example_study, tmp_path):
    results = open_study(example_study)
    inputs = load_inputs(example_study, "test")
    for seed in range(3):
        run = results.model_run(seed=seed)
        expected_logits = load_network(example_study, seed)(inputs).detach()
        assert_allclose(run.get_outputs(run.sets["id"]).logits, expected_logits, atol=1e-4)

    results.save_guard(tmp_path / "guard", seed=2, detector="react")
    guard = load_guard(tmp_path / "guard", trust_code=True)
    actual = guard.check(list(load_pixels(example_study, "test")[:5]))["score"]
    assert_allclose(actual, results.pool(seed=2).scores("react")[:5], rtol=1e-4)


@pytest.mark.slow
def test_detector_can_compute_input_gradients(example_study):
    def compute_gradient_norms(network, inputs):
        max_logits = network(inputs.requires_grad_()).amax(dim=1)
        (gradients,) = torch.autograd.grad(max_logits.sum(), inputs)
        return gradients.abs().sum((1, 2, 3))

    @dataclass(frozen=True)
    class GradientNorm(Detector):
        name = "gradient-norm"
        needs = (Need.LIVE,)

        def score(self, reference, outputs):
            network = outputs.network()
            norms = torch.cat([compute_gradient_norms(network, inputs) for inputs in outputs.batches()])
            # `network` is a copy, so zeroing its parameters must not affect later calls.
            for parameter in network.parameters():
                parameter.data.zero_()
            return norms.cpu().numpy()

    pool = open_study(example_study).pool("100% noise", seed=1)
    inputs = torch.cat([load_inputs(example_study, "test"), load_inputs(example_study, "noise")])
    expected = compute_gradient_norms(load_network(example_study, 1), inputs)
    assert_allclose(pool.scores(GradientNorm()), expected, rtol=2e-2)


def test_version_option_and_citation_file_match_pyproject(cli):
    version = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version").stdout == f"oodscope {version}\n"
    assert f"\nversion: {version}\n" in (REPOSITORY_ROOT / "CITATION.cff").read_text()
