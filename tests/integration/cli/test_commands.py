"""The `new`, `run`, `table` and `export` commands, and their errors for invalid studies."""

import csv
import io
import json
import re
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from oodscope import OodscopeError, Outputs, open_study, score
from support.factories import (
    SPECIAL_CHARACTER_NAMES,
    append_to_study,
    make_blob_outputs,
    replace_in_study,
    save_outputs,
    write_outputs_study,
    write_shapes,
)
from support.reference_implementations import compute_reference_scores

MUTATION_TOKENS = ["", "0", "-1", "1e99", "true", "[]", "{}", '""', '"*"', '"\\u0000"', '"id"', "ood", "é"]


def test_table_and_export_match_reference_implementations(cli, outputs_study, tmp_path):
    train, id_outputs, ood_outputs = make_blob_outputs(query_count=240)
    pool = Outputs.join((id_outputs, slice(120)), (ood_outputs, slice(120)))
    expected = compute_reference_scores(train, pool)
    expected |= {name: score(name, train, pool) for name in ("fused", "fused-pool")}

    assert cli("export", outputs_study, tmp_path / "scores.parquet").returncode == 0
    scores = pd.read_parquet(tmp_path / "scores.parquet").query("pool == 'far'")
    assert list(scores.columns[:7]) == ["model", "seed", "pool", "set", "row", "image", "label"]
    assert scores["row"].tolist() == [*range(120), *range(120)]

    records = json.loads(cli("table", outputs_study, "--format", "json").stdout)
    assert {record["detector"] for record in records} == expected.keys() - {"knn-combined", "patch-knn"}
    for record in records:
        detector = record["detector"]
        assert (record["model"], record["ood"]) == ("given", "far")
        assert_allclose(scores[detector], expected[detector], rtol=2e-4, atol=1e-5)
        assert record["auroc"] == pytest.approx(roc_auc_score(scores["set"] == "far", scores[detector]))


def test_new_writes_relative_paths_and_never_overwrites(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ('my "cats"', "digits/test", "more/digits", "x=y"):
        write_shapes(tmp_path / directory, {"": 0}, 1, 0)
    study_path = tmp_path / "work/s.toml"
    set_options = "--train", 'my "cats"', "--ood", "digits/test", "--ood", "more/digits", "--audit", "new=x=y"
    assert cli("new", "work/s.toml", *set_options, "--backbone", "timm:resnet18", "--image-size", 112).returncode == 0
    study_text = study_path.read_text()
    assert tomllib.loads(study_text) == {
        "data": {
            "train": '../my "cats"',
            "ood": {"digits": "../digits/test", "digits-2": "../more/digits"},
            "audit": {"new": "../x=y"},
        },
        "models": {"main": {"backbone": "timm:resnet18", "fit": "probe", "image_size": 112}},
    }
    assert "already exists" in cli("new", "work/s.toml", *set_options).stderr
    assert study_path.read_text() == study_text


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_pattern"),
    [
        ('"novel"', '"nowhere"', 'Set "novel": .*nowhere does not exist'),
        ('"novel"', '"empty"', 'Set "novel": "empty" holds no images'),
        ('"novel"', r'"photos\new"', "single quotes"),
        ("train =", "trian =", 'unknown key "data.trian". Did you mean "train"'),
        ("epochs", "epoch", 'Did you mean "epochs"'),
        ("epochs = 12", "epochs = 0", '"models.small.epochs" is 0'),
        ("epochs = 12", 'fit = "probe"', "no pretrained weights"),
        ("ood.novel", "ood.ID", "is already in use"),
        ("[models", '[detectors]\nuse = ["knn-distanse"]\n[models', 'Did you mean "knn-distance"'),
        ("[models", '[detectors]\nuse = [{name = "typicality", kk = 3}]\n[models', 'no parameter "kk"'),
        ("[models", '[detectors]\nuse = [{name = "knn-plus", k = 500}]\n[models', "k is 500.*only 160 images"),
        ("[models", '[detectors]\nuse = ["no_module:Thing"]\n[models', 'Cannot load "no_module:Thing"'),
        ("[models", '[models.b]\nbackbone = "timm:resnett18"\n[models', 'Did you mean "resnet18"'),
        (
            "[models",
            '[models.b]\nbackbone = "timm:resnet18"\nweights = "w.pt"\n[models',
            "must state its preprocessing",
        ),
        ("[models", '[models.b]\noutputs = "z/{set}.npz"\n[models', 'no outputs for set "train"'),
        ("[data]", "format = 2\n[data]", "newer oodscope"),
    ],
)
def test_invalid_study_gives_one_error_before_computation(
    cli, image_study, operation_counts, old_text, new_text, expected_pattern
):
    image_study.with_name("empty").mkdir()
    replace_in_study(image_study, old_text, new_text)
    replace_in_study(image_study, "image_size = 16", "image_size = 20")  # Invalidates the cached outputs.
    completed = cli("run", image_study)
    assert completed.returncode == 2
    assert completed.stdout == ""
    assert len(completed.stderr.splitlines()) == 1
    assert re.search(expected_pattern, completed.stderr)
    assert not operation_counts


@pytest.mark.slow
def test_failed_download_stops_run_before_training(image_study, monkeypatch, tmp_path):
    replace_in_study(image_study, "epochs = 12", "epochs = 13")
    append_to_study(image_study, '[models.hub]\nbackbone = "timm:resnet18.a1_in1k"')
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    completed = subprocess.run([sys.executable, "-m", "oodscope", "run", image_study], capture_output=True, text=True)
    assert completed.returncode == 2
    assert "cannot be downloaded" in completed.stderr
    assert "cannot find the requested files in the local cache). Connect" in completed.stderr
    assert "Traceback" not in completed.stderr
    weights_paths = list(image_study.with_suffix(".saved").glob("weights/*.safetensors"))
    assert len(weights_paths) == 1


@pytest.fixture(scope="module")
def mutation_base_study(tmp_path_factory):
    extra = '[detectors]\nuse = ["msp", { name = "knn-plus", k = 5 }]\n[models.m]\noutputs = "{set}.npz"\nseeds = [0]'
    return write_outputs_study(tmp_path_factory.mktemp("mutation"), extra)


@settings(max_examples=150)
@given(data=st.data())
def test_mutated_study_gives_table_or_oodscope_error(mutation_base_study, data):
    tokens = re.findall(r'"[^"]*"|\w+|\W', mutation_base_study.read_text())
    token_indices = [index for index, token in enumerate(tokens) if token.strip()]
    mutated_index = data.draw(st.sampled_from(token_indices))
    tokens[mutated_index] = data.draw(st.sampled_from(MUTATION_TOKENS))
    mutated_path = mutation_base_study.with_name("mutated.toml")
    mutated_path.write_text("".join(tokens))
    try:
        table = open_study(mutated_path).table()
    except OodscopeError as error:
        output = str(error)
    else:
        output = table.to_string()
    assert len(output) > 20


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_open_study_accepts_windows_encodings_and_line_endings(outputs_study, encoding):
    replace_in_study(outputs_study, "ood.far", 'ood."très loin"')
    study_text = outputs_study.read_text().replace("\n", "\r\n")
    outputs_study.write_bytes(study_text.encode(encoding))
    assert open_study(outputs_study).list_pool_names("ood") == ["très loin"]


def test_precomputed_model_requires_id_set(cli, outputs_study):
    replace_in_study(outputs_study, 'id = "id.npz"', "")
    assert "was trained on all of" in cli("table", outputs_study).stderr


def test_feature_dimension_mismatch_names_both_sets(cli, outputs_study):
    np.savez(outputs_study.with_name("far.npz"), features=np.ones((4, 7)))
    assert 'Set "far": 7 features per image, but "train" has 12' in cli("table", outputs_study).stderr


def test_run_lists_unsupported_detectors_with_reasons(outputs_study):
    train, _, _ = make_blob_outputs()
    save_outputs(outputs_study.with_name("train.npz"), train, labels=None, logits=None, head_weight=None)
    run = open_study(outputs_study).model_run()
    assert {"knn-distance", "typicality", "mahalanobis"} <= run.detectors.keys()
    assert "logits" in run.unsupported_detectors["msp"]
    assert "two classes" in run.unsupported_detectors["rmd"]


def write_shuffled_outputs(results, include_paths):
    """Write each set's features and labels in a random order, optionally with the images' Windows paths."""
    for set_name, images in results.sets.items():
        features = results.model_run().get_outputs(images).features
        order = np.random.default_rng(0).permutation(len(images))
        arrays = {"features": features[order], "labels": images.labels[order]}
        if include_paths:
            arrays["paths"] = np.char.add(f"C:\\data\\{set_name}\\", images.image_names[order])
        np.savez(results.study.directory / f"{set_name}.npz", **arrays)


def test_shuffled_outputs_are_matched_by_path_and_rejected_without_paths(image_study):
    original_results = open_study(image_study)
    write_shuffled_outputs(original_results, include_paths=True)
    append_to_study(image_study, '[models.precomputed]\noutputs = "{set}.npz"')
    pool = open_study(image_study).pool("novel", "precomputed")
    assert_allclose(pool.scores("knn-combined"), original_results.pool("novel").scores("knn-combined"))

    write_shuffled_outputs(original_results, include_paths=False)
    with pytest.raises(OodscopeError, match="another order"):
        open_study(image_study).table()


def test_accuracy_matches_classes_by_name_if_id_set_lacks_a_class(image_study):
    images = open_study(image_study).pool("novel").images
    removed_class = SPECIAL_CHARACTER_NAMES[0]
    remaining_images = images[(images["set"] == "id") & (images["label"] != removed_class)]
    (image_study.parent / "id" / removed_class).rename(image_study.with_name("removed"))
    accuracy = open_study(image_study).model_run().accuracy
    assert accuracy == pytest.approx((remaining_images["label"] == remaining_images["prediction"]).mean())
    assert accuracy > 0.7


def test_names_are_escaped_in_csv_latex_and_markdown(cli, image_study, tmp_path):
    replace_in_study(image_study, "ood.novel", 'ood."=a_b & 5%|<b>"')
    cli("export", image_study, tmp_path / "scores.csv")
    id_labels = pd.read_csv(tmp_path / "scores.csv").query("set == 'id'")["label"]
    assert set(id_labels) == {*SPECIAL_CHARACTER_NAMES, "'=1+1"} - {"=1+1"}

    table = pd.read_csv(io.StringIO(cli("table", image_study, "--format", "csv").stdout))
    assert set(table["ood"]) == {"'=a_b & 5%|<b>"}

    latex = cli("table", image_study, "--format", "latex").stdout
    assert r"small & =a\_b \& 5\%\textbar{}\textless{}b\textgreater{} & " in latex
    for fragment in (r"\toprule", r"\textbf{", r"typicality$^\dagger$"):
        assert fragment in latex

    assert r"=a\_b \& 5%\|\<b\>" in cli("table", image_study, "--format", "markdown").stdout


def test_control_characters_are_quoted_in_csv_and_removed_from_tables(cli, image_study):
    (image_study.parent / "incoming/5-000.png").rename(image_study.parent / "incoming/a\r=2+2.png")
    replace_in_study(image_study, "ood.novel", r'ood."no\u001b[31mvel"')
    csv_text = cli("audit", image_study, "--format", "csv").stdout
    rows = list(csv.reader(io.StringIO(csv_text, newline="")))
    assert len(rows) == 34
    assert "a\r=2+2.png" in [row[2] for row in rows]
    for table_format in ("text", "markdown", "latex"):
        completed = cli("table", image_study, "--format", table_format)
        assert completed.returncode == 0
        assert "\x1b" not in completed.stdout


def test_export_does_not_overwrite_input_file(cli, image_study):
    manifest_path = image_study.with_name("list.csv")
    manifest_path.write_text("path\nincoming/blank-0.png\n")
    replace_in_study(image_study, '"incoming"', '"list.csv"')
    assert "one of the study's inputs" in cli("export", image_study, manifest_path).stderr
    assert manifest_path.read_text() == "path\nincoming/blank-0.png\n"


def test_reading_cached_study_imports_no_heavy_library(image_study):
    code = (
        "import sys, oodscope\n"
        "results = oodscope.open_study(sys.argv[1])\n"
        "results.run()\n"
        "results.scores()\n"
        "print(*sys.modules)"
    )
    completed = subprocess.run([sys.executable, "-c", code, image_study], capture_output=True, text=True, check=True)
    module_names = set(completed.stdout.split())
    assert "oodscope.experiment" in module_names
    assert not {"torch", "timm", "faiss", "umap", "sklearn", "streamlit", "loky"} & module_names
