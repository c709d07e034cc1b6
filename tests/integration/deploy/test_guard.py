"""A guard flags the same images as `audit`, and depends only on its own directory."""

import gc
import io
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from numpy.testing import assert_allclose
from PIL import ExifTags, Image
from safetensors.torch import save_file

from oodscope import Need, OodscopeError, built_in, load_guard, open_study
from oodscope.cache.keys import hash_json
from support.factories import (
    SMALL_MODEL_TOML,
    draw_shape,
    replace_in_study,
    write_head_model,
    write_image_study,
    write_shapes,
)
from support.processes import run_forked_python

# The detectors that need neither a pool nor a text encoder.
GUARD_DETECTOR_NAMES = [
    name for name, detector_class in built_in().items() if {Need.POOL, Need.WORDS}.isdisjoint(detector_class.needs)
]
PRETRAINED_MODEL_TOML = """
[models.m]
backbone = "test_resnet"
weights = "w.safetensors"
image_size = 32
mean = [0.1, 0.2, 0.3]
std = [1, 1, 2]
"""


def assert_guard_matches_audit(guard, results, detector="fused", **audit_options):
    """Compare `guard.check` with `results.audit` on the audit set, and return the guard's DataFrame."""
    expected = results.audit(detector=detector, **audit_options).sort_values("image", ignore_index=True)
    actual = guard.check([results.study.directory / "incoming" / name for name in expected["image"]])
    assert_allclose(actual["score"], expected["score"], rtol=1e-3, atol=1e-5)
    columns = ["p_value", "flagged", "prediction"]
    p_value_step = 1 / (1 + len(results.sets["id"]))
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=1.01 * p_value_step)
    return actual


@pytest.fixture(scope="module")
def float32_results(tmp_path_factory):
    """A study whose audit set has large, EXIF-rotated, transparent and 16-bit images.

    In float32, the batch size has a negligible effect on the scores.
    """
    directory = tmp_path_factory.mktemp("guard")
    study_path = write_image_study(directory, SMALL_MODEL_TOML + 'precision = "float32"', count=16)
    rng = np.random.default_rng(5)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    draw_shape(2, rng).resize((640, 480)).save(directory / "incoming/rotated.jpg", exif=exif)
    draw_shape(5, rng, 300).save(directory / "incoming/noise.jpg")
    draw_shape(1, rng).convert("LA").save(directory / "incoming/alpha.png")
    grayscale_pixels = np.asarray(draw_shape(0, rng).convert("L"), np.uint16)
    Image.fromarray(grayscale_pixels * 257).save(directory / "incoming/16-bit.png")
    return open_study(study_path)


@pytest.fixture(scope="module")
def guard_directory(float32_results):
    directory = float32_results.study.directory / "guard"
    float32_results.save_guard(directory)
    return directory


@pytest.fixture(scope="module")
def guard(guard_directory):
    return load_guard(guard_directory)


@pytest.mark.parametrize("name", GUARD_DETECTOR_NAMES)
def test_guard_matches_audit_for_each_detector(float32_results, tmp_path, name):
    float32_results.save_guard(tmp_path / "guard", detector=name, false_alarm_rate=0.1)
    assert_guard_matches_audit(load_guard(tmp_path / "guard"), float32_results, detector=name, false_alarm_rate=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        "fit = 'none'\ncrop = 0.8",
        "fit = 'probe'\nmax_steps = 20",
        "fit = 'head'\nmax_steps = 20\nlayers = ['layer2']",
        "fit = 'finetune'\nmax_steps = 5",
        "fit = 'finetune'\nblocks = 2\nloss = 'supcon'\nmax_steps = 5",
    ],
    ids=["none", "probe", "head", "finetune", "finetune-blocks"],
)
@pytest.mark.slow
def test_guard_matches_audit_for_each_strategy_after_study_moves(cli, tmp_path, settings):
    study_directory = tmp_path / "study"
    study_path = write_image_study(study_directory, PRETRAINED_MODEL_TOML + settings, count=8)
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet", num_classes=4).state_dict(), study_directory / "w.safetensors")
    assert cli("guard", study_path, tmp_path / "guard").returncode == 0

    moved_path = study_directory.rename(tmp_path / "moved") / study_path.name
    actual = assert_guard_matches_audit(load_guard(tmp_path / "guard"), open_study(moved_path))
    assert actual["flagged"].any()
    assert str(tmp_path) not in (tmp_path / "guard/guard.json").read_text()


def test_guard_matches_audit_for_unlabeled_and_imbalanced_training_sets(tmp_path):
    study_path = write_image_study(tmp_path, write_head_model(tmp_path), count=4)
    shutil.rmtree(tmp_path / "train")
    write_shapes(tmp_path / "train", {"": 0}, 40, 0)
    write_shapes(tmp_path / "id", {"majority": 0, "minority": 2}, 110, 1)
    results = open_study(study_path)
    actual = assert_guard_matches_audit(results.save_guard(tmp_path / "unlabeled"), results)
    assert set(actual["prediction"]) == {""}

    shutil.rmtree(tmp_path / "train")
    write_shapes(tmp_path / "train", {"majority": 0}, 120, 0)
    write_shapes(tmp_path / "train", {"minority": 2}, 10, 0)
    results = open_study(study_path)
    assert results.flag().calibration_counts.max() < len(results.sets["id"])
    assert_guard_matches_audit(results.save_guard(tmp_path / "imbalanced"), results)


def test_check_scores_all_input_types_equally_without_mutating_them(float32_results, guard):
    path = float32_results.study.directory / "incoming/4-001.png"
    unloaded_image = Image.open(path)
    pixels = np.asarray(Image.open(path))
    inputs = [
        str(path),
        path.read_bytes(),
        unloaded_image,
        Image.fromarray(pixels),
        pixels,
        pixels / 255,
        pixels.astype(int),
        torch.tensor(pixels).permute(2, 0, 1) / 255,
    ]
    expected = guard.check(path)["score"].item()
    assert guard.check(io.BytesIO(path.read_bytes()))["score"].item() == expected
    assert_allclose(guard.check(inputs)["score"], [expected] * len(inputs), rtol=1e-4)
    assert_allclose([guard.check(image)["score"].item() for image in inputs], expected, rtol=1e-4)
    assert_allclose(guard.check(np.stack([pixels] * 3))["score"], [expected] * 3, rtol=1e-4)
    assert np.array_equal(unloaded_image, pixels)

    jpeg_path = float32_results.study.directory / "incoming/noise.jpg"
    assert guard.check(Image.open(jpeg_path)).equals(guard.check(jpeg_path))
    dark_pixels = pixels // 20
    assert guard.check(dark_pixels / 255).equals(guard.check(dark_pixels))


def test_check_returns_empty_frame_for_no_images(guard):
    assert guard.check([]).shape == (0, 4)


@pytest.mark.parametrize(
    ("invalid_input", "message"),
    [
        ("missing.png", "Cannot check missing.png: not readable: No such file"),
        (b"plain text", "item 0: none of JPEG"),
        ([np.zeros((9, 9)), np.full((9, 9, 3), -0.5)], "item 1: .*not normalised"),
        (np.zeros(9), "item 0: .*has shape"),
        (None, "item 0: a NoneType"),
    ],
)
def test_check_rejects_invalid_input(guard, invalid_input, message):
    with pytest.raises(OodscopeError, match=message):
        guard.check(invalid_input)


def test_check_is_thread_safe(float32_results, guard):
    paths = sorted(float32_results.study.directory.glob("incoming/*"))
    expected_frames = [guard.check(path) for path in paths]
    with ThreadPoolExecutor(8) as executor:
        actual = pd.concat(executor.map(guard.check, paths * 5))
    pd.testing.assert_frame_equal(actual, pd.concat(expected_frames * 5))


def test_check_retains_no_objects(float32_results, guard):
    paths = sorted(float32_results.study.directory.glob("incoming/*"))
    object_counts = []
    for _ in range(2):
        for path in paths * 4:
            guard.check(path)
        gc.collect()
        object_counts.append(len(gc.get_objects()))
    assert object_counts[1] - object_counts[0] < len(paths)


# Prints each write and socket call, then the flags of the images in its arguments, and whether Streamlit is imported.
AUDIT_HOOK_SCRIPT = """
import os, sys

def print_side_effect(event, arguments):
    is_write = event == "open" and isinstance(arguments[0], str) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (is_write and arguments[0] != os.devnull) or event in ("os.mkdir", "socket.connect", "socket.getaddrinfo"):
        print(event, arguments)

import timm, torch
sys.addaudithook(print_side_effect)
from oodscope import load_guard
print(load_guard("guard").check(sys.argv[1:])["flagged"].tolist(), "streamlit" in sys.modules)
"""


@pytest.mark.parametrize("model", [SMALL_MODEL_TOML, ""], ids=["small", "default"])
@pytest.mark.slow
def test_guard_uses_no_disk_writes_sockets_or_streamlit(tmp_path, monkeypatch, model):
    image_names = ["5-000.png", "0-000.png"]
    study_path = replace_in_study(write_image_study(tmp_path, model, count=7), 'ood.novel = "novel"', "")
    results = open_study(study_path)
    results.save_guard(tmp_path / "guard")
    expected_flags = results.audit().set_index("image")["flagged"][image_names].tolist()
    assert expected_flags[0]

    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    command = [sys.executable, "-B", "-c", AUDIT_HOOK_SCRIPT, *(f"incoming/{name}" for name in image_names)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == f"{expected_flags} False\n"


NETWORK_SOURCE = """
from torch import nn
from helpers.sizes import FEATURE_DIM

def build_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, FEATURE_DIM))
"""
DETECTOR_SOURCE = """
from dataclasses import dataclass
from oodscope import Detector

@dataclass(frozen=True)
class MeanDistance(Detector):
    name = "mean-distance"
    weights: tuple[float, float] = (1, 0)

    def fit(self, reference):
        return {"mean": reference.train.features.mean(axis=0)}

    def score(self, reference, outputs):
        from helpers.sizes import FEATURE_DIM
        deviation = abs(outputs.features - self.state["mean"]).sum(axis=1) / FEATURE_DIM
        return self.weights[0] * deviation + self.weights[1] * reference.neighbors(outputs).distances[:, 20]
"""
USER_CODE_TOML = """
[models.m]
backbone = "user_network:build_network"
fit = "scratch"
image_size = 8
epochs = 1
precision = "float32"

[detectors]
use = [{ name = "user_detector:MeanDistance", weights = [2, 3] }]
"""


def test_guard_bundles_user_code_and_requires_trust_code(cli, tmp_path):
    study_directory = tmp_path / "study"
    (study_directory / "helpers").mkdir(parents=True)
    (study_directory / "helpers/sizes.py").write_text("FEATURE_DIM = 9")
    (study_directory / "user_network.py").write_text(NETWORK_SOURCE)
    (study_directory / "user_detector.py").write_text(DETECTOR_SOURCE)
    study_path = write_image_study(study_directory, USER_CODE_TOML, count=8)
    label = open_study(study_path).study.detectors[0].label
    assert "trust_code=True" in cli("guard", study_path, tmp_path / "guard", "--detector", label).stderr
    expected = open_study(study_path).audit(detector=label).set_index("image")["score"]["5-000.png"]
    image_path = shutil.copy(study_directory / "incoming/5-000.png", tmp_path)
    shutil.rmtree(study_directory)

    with pytest.raises(
        OodscopeError, match=r'would run its Python code, "user_network:build_network".*trust_code=True'
    ):
        load_guard(tmp_path / "guard")
    script = "import sys, oodscope; print(oodscope.load_guard('guard', trust_code=True).check(sys.argv[1])['score'][0])"
    process = run_forked_python("-c", script, image_path, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert float(process.stdout) == pytest.approx(expected, rel=1e-4)
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--detector", "typicality"], 'is transductive.*such as "fused"'),
        (["--detector", "msp(group=3)"], "is transductive"),
        (["--false-alarm-rate", 5], "between 0 and 1"),
    ],
)
def test_guard_command_rejects_invalid_options_before_training(cli, tmp_path, operation_counts, options, message):
    process = cli("guard", write_image_study(tmp_path, count=2), tmp_path / "guard", *options)
    assert process.returncode == 2
    assert re.search(message, process.stderr)
    assert not operation_counts
    assert not (tmp_path / "guard").exists()


def test_guard_command_rejects_precomputed_model(cli, outputs_study, tmp_path):
    assert "has only precomputed outputs" in cli("guard", outputs_study, tmp_path / "guard").stderr
    assert not (tmp_path / "guard").exists()


def test_guard_command_rejects_rate_below_smallest_p_value(cli, float32_results, tmp_path):
    process = cli("guard", float32_results.study.path, tmp_path / "guard", "--false-alarm-rate", 0.001)
    assert 'needs 999 images in "id"' in process.stderr
    assert not (tmp_path / "guard").exists()


def test_guard_command_does_not_overwrite_existing_guard(cli, float32_results, guard_directory):
    original_metadata = (guard_directory / "guard.json").read_bytes()
    assert "already exists" in cli("guard", float32_results.study.path, guard_directory, "--detector", "msp").stderr
    assert (guard_directory / "guard.json").read_bytes() == original_metadata


def rewrite_metadata(path, **changes):
    """Apply `changes` to the guard.json at `path`, and store a matching hash."""
    metadata = json.loads(path.read_text()) | changes
    del metadata["hash"]
    path.write_text(json.dumps(metadata | {"hash": hash_json(metadata)}))


def flip_middle_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:50])


@pytest.mark.parametrize(
    ("file_name", "modify_file", "message"),
    [
        ("guard.json", partial(rewrite_metadata, format=2, model=None), "newer oodscope"),
        ("guard.json", partial(rewrite_metadata, classes=None), "corrupt: guard.json"),
        ("guard.json", partial(rewrite_metadata, detector_version=0), "Save the guard again"),
        ("guard.json", partial(rewrite_metadata, detector={"name": "os:getcwd"}), "would run its Python code"),
        (
            "guard.json",
            partial(rewrite_metadata, model={"backbone": "oodscope:small-cnn", "image_size": 24}),
            "is not built as it was",
        ),
        ("guard.json", lambda path: replace_in_study(path, '"group": 1', '"group": 5'), "guard.json has been changed"),
        ("guard.json", truncate_file, "corrupt: guard.json"),
        ("guard.json", Path.unlink, "is not a guard"),
        ("network.safetensors", flip_middle_bit, "network.safetensors is not the file that was saved"),
        ("arrays.npz", flip_middle_bit, "arrays.npz is not the file that was saved"),
        ("arrays.npz", Path.unlink, "arrays.npz is missing"),
    ],
)
def test_load_guard_rejects_corrupt_or_incompatible_directory(
    guard_directory, tmp_path, file_name, modify_file, message
):
    copied_directory = shutil.copytree(guard_directory, tmp_path / "guard")
    modify_file(copied_directory / file_name)
    with pytest.raises(OodscopeError, match=message):
        load_guard(copied_directory)
