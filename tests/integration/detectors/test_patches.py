"""Patch features, the patch bank of `patch-knn`, and its anomaly maps."""

import io
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import save_file

from oodscope import OodscopeError, Reference, load_guard, open_study, score
from oodscope.audit.explanations import explain_flag
from oodscope.data.outputs import InferenceHooks
from oodscope.detectors import scoring
from oodscope.detectors.checks import make_blob_outputs
from oodscope.detectors.distance.patch_knn import PatchKnn, describe_peak_location
from oodscope.display.overlay import encode_with_heatmap
from oodscope.experiment.anomaly_maps import AnomalyPeak, compute_anomaly_map, find_anomaly_peak, supports_anomaly_maps
from oodscope.models.inference.network import Network
from support.factories import DEFECT_LOCATIONS, append_to_study, replace_in_study, write_defect_study

ID_IMAGE_COUNT = 30


@pytest.fixture
def patch_inputs(monkeypatch):
    """The input of each call to `Network.compute_patches`."""
    inputs = []
    original_compute_patches = Network.compute_patches

    def record_input(self, pixels):
        inputs.append(pixels)
        return original_compute_patches(self, pixels)

    monkeypatch.setattr(Network, "compute_patches", record_input)
    return inputs


@pytest.fixture(scope="module")
def defect_results(tmp_path_factory):
    """A study of images with defects. Its model has a centre crop, which patch features must ignore."""
    return open_study(write_defect_study(tmp_path_factory.mktemp("defects"), "crop = 0.5", count=ID_IMAGE_COUNT))


def write_backbone_study(directory, backbone, network, image_size, settings="", fit="none"):
    """Write a defect study whose model is `backbone` with the weights of `network`, and return its path."""
    save_file(network.state_dict(), directory / "custom.safetensors")
    study_path = write_defect_study(directory, f'precision = "float32"\n{settings}', fit, count=4)
    replace_in_study(study_path, "oodscope:small-cnn", backbone)
    replace_in_study(study_path, "frozen.safetensors", "custom.safetensors")
    return replace_in_study(study_path, "image_size = 32", f"image_size = {image_size}")


@pytest.mark.parametrize(
    ("backbone", "image_size", "late_layer", "to_grid"),
    [
        ("test_vit", 160, "blocks.3", lambda tokens: tokens[1:].reshape(10, 10, -1)),
        ("torchvision:resnet18", 64, "layer3.1", lambda feature_maps: feature_maps.permute(1, 2, 0)),
        ("swin_tiny_patch4_window7_224", 224, "layers.2.blocks.4", lambda feature_maps: feature_maps),
    ],
)
@pytest.mark.slow
def test_patches_equal_block_outputs_for_full_image_and_quadrant(tmp_path, backbone, image_size, late_layer, to_grid):
    torch.manual_seed(0)
    network = torchvision.models.resnet18() if "resnet" in backbone else timm.create_model(backbone)
    pool = open_study(write_backbone_study(tmp_path, backbone, network, image_size)).pool()

    enlarged_image = pool.id_set.load_image(1).resize((2 * image_size, 2 * image_size), Image.Resampling.BICUBIC)
    full_view = enlarged_image.resize((image_size, image_size), Image.Resampling.BICUBIC)
    upper_right_view = enlarged_image.crop((image_size, 0, 2 * image_size, image_size))
    pixels = torch.tensor(np.stack([full_view, upper_right_view])).permute(0, 3, 1, 2)
    activations = []
    network.get_submodule(late_layer).register_forward_hook(lambda _, __, output: activations.extend(output.clone()))
    with torch.no_grad():
        network.eval()((pixels / 255 - 0.5) / 0.2)

    full_grid, tiled_grid = pool.outputs.patches(1)[2:]
    side = len(full_grid)
    assert_allclose(full_grid, to_grid(activations[0]), rtol=1e-3, atol=1e-3)
    assert_allclose(tiled_grid[:side, side:], to_grid(activations[1]), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("fit", "settings"), [("finetune", ""), ("finetune", "blocks = 2"), ("head", "")])
def test_trained_model_patches_match_layers_and_guard_scores(tmp_path, fit, settings):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet")
    study_path = write_backbone_study(tmp_path, "test_resnet", network, 64, f"{settings}\nmax_steps = 3", fit)
    for image_index, path in enumerate(sorted((tmp_path / "train").iterdir())):
        class_directory = path.parent / str(image_index % 2)
        class_directory.mkdir(exist_ok=True)
        path.rename(class_directory / path.name)
    results = open_study(study_path)
    pool = results.pool()

    grids = pool.outputs.patches(0)
    for grid, layer_name in ((grids[0], "middle"), (grids[2], "late")):
        assert_allclose(grid.mean(axis=(0, 1)), pool.outputs.layers[layer_name][0], atol=0.02 * np.abs(grid).max())

    results.save_guard(tmp_path / "guard", detector="patch-knn", false_alarm_rate=0.25)
    actual = load_guard(tmp_path / "guard").check(
        [tmp_path / "incoming" / name for name in pool.target_set.image_names]
    )
    _, expected_scores = pool.split(pool.scores("patch-knn"))
    assert_allclose(actual["score"], expected_scores, rtol=1e-3)


def test_patch_bank_limits_image_count_and_patch_count():
    train = make_blob_outputs()[0]
    requested_indices = []

    def record_request(index):
        requested_indices.append(index)
        return train.patches(index)

    instrumented_train = replace(train, hooks=InferenceHooks(compute_patches=record_request))
    state = scoring.fit_detector(PatchKnn(images=7, bank=30), Reference(instrumented_train)).state
    assert len(requested_indices) == len(set(requested_indices)) == 7
    assert len(state["bank 0"]) == 7 * 2 * 2
    assert len(state["bank 1"]) == 30


def test_patch_knn_scores_are_finite_for_constant_training_patches():
    train, _, ood_outputs = make_blob_outputs()
    hooks = InferenceHooks(compute_patches=lambda _: [np.ones((side, side, 4)) for side in (2, 4)])
    assert np.isfinite(score("patch-knn", replace(train, hooks=hooks), ood_outputs)).all()


@pytest.mark.parametrize(
    ("row", "column", "expected"), [(0, 0, "at the upper left"), (3, 2, "in the middle"), (4, 3, "at the bottom")]
)
def test_describe_peak_location_uses_three_by_three_grid(row, column, expected):
    anomaly_map = np.zeros((6, 6))
    anomaly_map[row, column] = 1
    assert describe_peak_location(anomaly_map) == expected


def test_patches_are_computed_on_demand_and_once_per_image(tmp_path, patch_inputs):
    study_path = write_defect_study(tmp_path, count=6)
    open_study(study_path).run(pages=False)
    assert not patch_inputs

    append_to_study(study_path, '[detectors]\nuse = [{ name = "patch-knn", images = 2 }]')
    for _ in ("cold cache", "warm cache"):
        results = open_study(study_path)
        results.run(pages=False)
        explain_flag(results.flag(detector="patch-knn(images=2)"), 0)
    assert len(patch_inputs) == 2 + 6 + len(DEFECT_LOCATIONS)  # bank, ID and audit images


def test_patch_knn_rejects_precomputed_outputs(outputs_study):
    pool = open_study(outputs_study).pool()
    message = r'cannot run on model "given"\. It needs patches'
    assert not supports_anomaly_maps(pool.run)
    with pytest.raises(OodscopeError, match=message):
        pool.scores("patch-knn")
    with pytest.raises(OodscopeError, match=message):
        find_anomaly_peak(pool, 0)


def test_defects_are_flagged_and_localized(defect_results):
    audit = defect_results.flag(detector="patch-knn")
    assert audit.ranking["flagged"].all()
    for rank, row in audit.ranking.iterrows():
        location = row["image"].removesuffix(".png")
        assert explain_flag(audit, rank).endswith(f"a spot {location}.")
        expected_peak = AnomalyPeak(location, exceeding_id_count=0, id_count=ID_IMAGE_COUNT)
        assert find_anomaly_peak(defect_results.pool(), row["position"]) == expected_peak


def test_anomaly_map_is_zero_for_90_percent_of_id_images(defect_results):
    pool = defect_results.pool()
    anomaly_maps = [compute_anomaly_map(pool.run, pool.outputs, index) for index in range(ID_IMAGE_COUNT)]
    assert sum(anomaly_map.intensity.any() for anomaly_map in anomaly_maps) <= 3


def test_heatmap_overlay_is_centered_on_defect(defect_results):
    pool = defect_results.pool()
    for index, image_name in enumerate(pool.target_set.image_names, start=ID_IMAGE_COUNT):
        intensity = compute_anomaly_map(pool.run, pool.outputs, index).intensity
        encoded_overlay = encode_with_heatmap(Image.new("RGB", (120, 72)), intensity, 512)[0]
        red_channel = np.asarray(Image.open(io.BytesIO(encoded_overlay)))[..., 0]
        x, y = DEFECT_LOCATIONS[image_name.removesuffix(".png")]
        rows, columns = np.nonzero(red_channel > 100)
        assert red_channel[y, x] > 100
        assert np.hypot(columns.mean() - x, rows.mean() - y) < 8
        assert (red_channel < 10).mean() > 2 / 3
