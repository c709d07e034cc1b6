"""Models whose `image_size` is a height and a width."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms import v2

from oodscope import OodscopeError, analysis, open_study
from oodscope.data.decoding.resize import Resize
from oodscope.experiment.anomaly_maps import compute_anomaly_map
from oodscope.models.backbones.factory import build_backbone
from oodscope.models.backbones.layers import make_probe_images, run_with_layer_outputs
from oodscope.models.spec import ModelSpec
from oodscope.models.training.augment import apply_gaussian_blur
from support.factories import make_photo_crops, replace_in_study, write_image_study, write_study
from support.networks import assert_close

SMALL_CNN_TABLE = '[models.m]\nbackbone = "oodscope:small-cnn"\n'
NORMALIZATION = "mean = [0.5, 0.5, 0.5]\nstd = [0.2, 0.2, 0.2]\n"


def write_strips(directory, count, seed, defect_column=None):
    """Write noise images of 16 × 320 pixels, with a dark defect in the top rows at `defect_column`."""
    rng = np.random.default_rng(seed)
    directory.mkdir()
    for index in range(count):
        pixels = rng.integers(150, 180, (16, 320), np.uint8)
        if defect_column is not None:
            pixels[:4, defect_column : defect_column + 4] = 0
        Image.fromarray(pixels).save(directory / f"{index}.png")


def write_strip_study(directory, image_size):
    write_strips(directory / "train", 20, 0)
    write_strips(directory / "id", 20, 1)
    write_strips(directory / "defective", 2, 2, defect_column=290)
    torch.manual_seed(0)
    network = build_backbone(ModelSpec(backbone="oodscope:small-cnn"), directory).network[1]
    save_file(network.state_dict(), directory / "w.safetensors")
    model = f'{SMALL_CNN_TABLE}weights = "w.safetensors"\nfit = "none"\nimage_size = {image_size}\n{NORMALIZATION}'
    return write_study(directory, 'train = "train"\nid = "id"\naudit.defective = "defective"', model)


def test_heatmap_locates_defect_in_strip_and_guard_matches_study(tmp_path):
    results = open_study(write_strip_study(tmp_path, [16, 320]))
    run = results.model_run()
    anomaly_map = compute_anomaly_map(run, run.get_outputs(results.sets["defective"]))
    row_count, column_count = anomaly_map.intensity.shape
    assert column_count >= 20 * row_count
    assert anomaly_map.peak.location == "at the upper right"
    peak_column = anomaly_map.intensity.max(axis=0).argmax()
    assert (peak_column + 0.5) * 320 / column_count == pytest.approx(292, abs=8)

    guard = results.save_guard(tmp_path / "guard", detector="patch-knn(images=5, bank=200)")
    checks = guard.check([tmp_path / "id/0.png", tmp_path / "defective/0.png"])
    assert checks["score"][0] == pytest.approx(guard.id_scores[0], rel=1e-3)
    assert checks["flagged"][1]


@pytest.mark.parametrize(("image_size", "is_reported"), [(128, True), ([320, 16], True), ([16, 160], False)])
def test_data_check_reports_extreme_shape(tmp_path, image_size, is_reported):
    findings = analysis.data_check(open_study(write_strip_study(tmp_path, image_size))).findings
    assert any("320 px wide and 16 px high" in finding for finding in findings) == is_reported
    if image_size == 128:
        assert any("factor of 20. Set image_size = [32, 576]" in finding for finding in findings)


def test_equal_sides_name_same_weights_file_and_rectangle_trains(tmp_path):
    training = "max_steps = 2\naugment = { crop = 0.5, flip = 0.5, blur = 0.5 }\n"
    study_path = write_image_study(tmp_path, f"{SMALL_CNN_TABLE}{training}image_size = 16\n", 2)
    for old_size, new_size, file_count in [(16, 16, 1), (16, [16, 16], 1), ([16, 16], [16, 24], 2)]:
        replace_in_study(study_path, f"image_size = {old_size}", f"image_size = {new_size}")
        results = open_study(study_path)
        results.model_run().get_outputs(results.sets["id"])
        assert len(list(tmp_path.glob("study.saved/weights/*.safetensors"))) == file_count


@pytest.mark.parametrize("image_size", [4, 4096, [64], [64, 4], [64, 64, 3], [4096, 4096], "'64x640'", 64.5])
def test_invalid_image_size_is_rejected(tmp_path, image_size):
    with pytest.raises(OodscopeError, match=r"image_size.*\[height, width\]"):
        open_study(write_study(tmp_path, 'train = "train"', f"{SMALL_CNN_TABLE}image_size = {image_size}"))


@pytest.mark.parametrize(("size", "resized_shape"), [((16, 48), (96, 96)), ((40, 20), (80, 80))])
def test_crop_matches_torchvision(size, resized_shape):
    (photo,) = make_photo_crops(1, 0)
    expected = v2.CenterCrop(size)(v2.Resize(resized_shape)(photo))
    assert_allclose(Resize(size, 0.5, "bilinear")(photo), np.asarray(expected, int), atol=1)


def test_blur_matches_torchvision():
    images = make_probe_images((40, 100))
    expected = v2.functional.gaussian_blur(images, [5, 5], [1.5, 1.5])
    assert_close(apply_gaussian_blur(images, torch.tensor([1.5, 1.5])), expected)


@pytest.mark.parametrize(
    ("name", "layer", "to_grid"),
    [
        ("test_vit", "blocks.0", lambda tokens: tokens[:, 1:].unflatten(1, (2, 6))),
        ("test_convnext", "stages.1", lambda maps: maps.permute(0, 2, 3, 1)),
        ("test_convnext", "stages.1.blocks.0.norm", lambda maps: maps),
    ],
)
def test_patch_grid_has_layout_of_layer(name, layer, to_grid):
    backbone = build_backbone(ModelSpec(backbone=name, image_size=(32, 96), layers=(layer,)), None)
    layer_outputs = []
    backbone.network[1].get_submodule(layer).register_forward_hook(lambda *call: layer_outputs.append(call[2]))
    with torch.no_grad():
        _, grids = run_with_layer_outputs(backbone.network, make_probe_images((32, 96)), as_patches=True)
    assert_close(grids[layer], to_grid(layer_outputs[0]))
