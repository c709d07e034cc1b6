"""The `crop` and `interpolation` that OpenOOD's preset and open_clip's weights imply."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sklearn.datasets import load_sample_image
from torchvision import transforms

from oodscope import load_guard, open_study
from oodscope.experiment import Workspace
from support.factories import append_to_study, replace_in_study, write_image_study

PRESET_TOML = '[detectors]\npreset = "openood"\nuse = ["msp"]'
MODEL_TOML = '[models.m]\nbackbone = "oodscope:small-cnn"\nprecision = "float32"\nmax_steps = 2\n'


def remove_resolved_preprocessing_marker(weights_path):
    """Rewrite a weights file with the header of a release that had no preprocessing defaults."""
    with safe_open(weights_path, "numpy") as file:
        header = json.loads(file.metadata()["oodscope"])
    del header["has_resolved_preprocessing"]
    tensors = {name: values.copy() for name, values in load_file(weights_path).items()}
    save_file(tensors, weights_path, {"oodscope": json.dumps(header)})


@pytest.mark.parametrize(("image_size", "short_side"), [(32, 32), (224, 256)])
def test_preset_matches_openood_test_transform(tmp_path, image_size, short_side):
    study_path = write_image_study(tmp_path, f"{MODEL_TOML}image_size = {image_size}\n{PRESET_TOML}", 2)
    image = Image.fromarray(load_sample_image("china.jpg"))
    resized = transforms.Resize(short_side, transforms.InterpolationMode.BILINEAR)(image)
    expected = np.asarray(transforms.CenterCrop(image_size)(resized), int)
    assert_allclose(Workspace(study_path).get_model().encoder.resize(image), expected, atol=1)


def test_explicit_keys_override_preset(tmp_path):
    study_path = write_image_study(tmp_path, f'{MODEL_TOML}crop = 0.5\ninterpolation = "bicubic"\n{PRESET_TOML}', 2)
    spec = Workspace(study_path).get_model().spec
    assert (spec.crop, spec.interpolation) == (0.5, "bicubic")


@pytest.mark.parametrize(
    ("weights_name", "expected"), [("MobileCLIP-S1/datacompdr", "bilinear"), ("ViT-B-32/openai", "bicubic")]
)
@pytest.mark.parametrize("preset", ["", PRESET_TOML], ids=["default", "openood"])
def test_open_clip_uses_declared_interpolation(tmp_path, weights_name, expected, preset):
    study_path = write_image_study(tmp_path, f'[models.m]\nbackbone = "open_clip:{weights_name}"\n{preset}', 2)
    spec = Workspace(study_path).get_model().spec
    assert (spec.crop, spec.interpolation) == (None, expected)


def test_only_legacy_weights_keep_their_preprocessing(tmp_path):
    study_path = write_image_study(tmp_path, f"{MODEL_TOML}image_size = 8\n", 8)
    expected_scores = open_study(study_path).pool().scores("msp")
    (weights_path,) = tmp_path.glob("study.saved/weights/*.safetensors")
    append_to_study(study_path, PRESET_TOML)
    assert not Workspace(study_path).get_model().is_fitted(0)

    remove_resolved_preprocessing_marker(weights_path)
    results = open_study(study_path)
    assert_allclose(results.pool().scores("msp"), expected_scores)
    assert list(tmp_path.glob("study.saved/weights/*.safetensors")) == [weights_path]

    replace_in_study(study_path, "image_size = 8", 'image_size = 8\ncrop = 1\ninterpolation = "bilinear"')
    assert not Workspace(study_path).get_model().is_fitted(0)


def test_guard_stores_preset_preprocessing(tmp_path):
    results = open_study(write_image_study(tmp_path, f"{MODEL_TOML}image_size = 8\n{PRESET_TOML}", 8))
    results.save_guard(tmp_path / "guard", detector="msp")
    settings = json.loads((tmp_path / "guard" / "guard.json").read_text())["model"]
    assert (settings["crop"], settings["interpolation"]) == (1, "bilinear")
    pool = results.pool("novel")
    image_paths = [tmp_path / "novel" / name for name in pool.target_set.image_names]
    _, expected_scores = pool.split(pool.scores("msp"))
    assert_allclose(load_guard(tmp_path / "guard").check(image_paths)["score"], expected_scores, atol=1e-5)
