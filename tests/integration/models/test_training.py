"""Losses, augmentations, training strategies, users' weights, example studies and inference optimizations."""

import runpy
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import tomlkit
import torch
import torchvision
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import save_file
from scipy.stats import ks_2samp
from timm.models.vision_transformer import VisionTransformer
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import v2

from oodscope import OodscopeError, analysis, open_study
from oodscope.config.schema import read_study
from oodscope.data.decoding.resize import Resize
from oodscope.data.readers.builtin_datasets import BUILTIN_DATASET_NAMES
from oodscope.models.backbones.layers import register_layer_hook, run_with_layer_outputs
from oodscope.models.inference.optimization import optimize_for_inference
from oodscope.models.spec import Augmentation
from oodscope.models.training import augment, checkpoints, loop
from oodscope.models.training.losses import compute_supcon_loss
from oodscope.runtime import memory
from support.factories import (
    SMALL_MODEL_TOML,
    PickleCanary,
    append_to_study,
    replace_in_study,
    write_head_model,
    write_image_study,
)
from support.networks import PREPROCESSING, own_weights, weights_of

IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


def test_supcon_loss_matches_formula():
    embeddings = torch.nn.functional.normalize(IMAGES[0, 0, :7].double() - 0.5)
    labels = np.array([0, 0, 1, 1, 1, 2, 0])
    temperature = 0.1
    affinities = (embeddings @ embeddings.T / temperature).exp().numpy()
    anchor_losses = []
    for anchor_index, label in enumerate(labels):
        is_other = np.arange(len(labels)) != anchor_index
        is_positive = is_other & (labels == label)
        if is_positive.any():
            probabilities = affinities[anchor_index, is_positive] / affinities[anchor_index, is_other].sum()
            anchor_losses.append(-np.log(probabilities).mean())
    actual = compute_supcon_loss(embeddings, torch.tensor(labels), temperature).item()
    assert actual == pytest.approx(np.mean(anchor_losses))


@pytest.mark.parametrize(
    ("function_name", "identity_value"),
    [("adjust_brightness", 1), ("adjust_contrast", 1), ("adjust_saturation", 1), ("adjust_hue", 0)],
)
def test_color_adjustment_matches_torchvision(function_name, identity_value):
    changes = torch.tensor([-0.3, -0.05, 0.1, 0.4])
    adjust_with_torchvision = getattr(v2.functional, function_name)
    expected_images = [
        adjust_with_torchvision(image, identity_value + change.item())
        for image, change in zip(IMAGES, changes, strict=True)
    ]
    actual = getattr(augment, function_name)(IMAGES, changes.view(4, 1, 1, 1))
    assert_allclose(actual.clamp(0, 1), torch.stack(expected_images), atol=2e-4)


def test_gaussian_blur_matches_torchvision():
    sigmas = [0.1, 0.7, 1.3, 2.0]
    expected_images = [
        v2.functional.gaussian_blur(image, 3, sigma) for image, sigma in zip(IMAGES, sigmas, strict=True)
    ]
    assert_allclose(augment.apply_gaussian_blur(IMAGES, torch.tensor(sigmas)), torch.stack(expected_images), atol=1e-5)


def test_flip_mirrors_horizontally():
    assert_allclose(augment.augment_batch(IMAGES.clone(), Augmentation(flip=1)), IMAGES.flip(3), atol=1e-5)


def test_crop_area_distribution_matches_torchvision():
    sample_count = 1500
    side = 500
    image = torch.empty(1, side, side)
    expected_areas = []
    for _ in range(sample_count):
        _, _, height, width = v2.RandomResizedCrop.get_params(image, scale=(0.2, 1), ratio=(3 / 4, 4 / 3))
        expected_areas.append(height * width / side**2)
    actual_areas = augment.sample_crop_sizes(sample_count, 0.2).prod(dim=1)
    assert ks_2samp(actual_areas, expected_areas).pvalue > 0.01


@pytest.mark.parametrize(
    ("settings", "expected_changed_fraction", "min_distinct_count"),
    [
        ({"crop": 0.2}, 1, 150),
        ({"flip": 0.5}, 0.5, 2),
        ({"jitter": (0.4, 0.4, 0.4, 0.1)}, 1, 150),
        ({"greyscale": 0.2}, 0.2, 2),
        ({"blur": 0.5}, 0.5, 150),
    ],
)
def test_augmentation_is_sampled_per_image(settings, expected_changed_fraction, min_distinct_count):
    augmented_images = augment.augment_batch(IMAGES[:1].repeat(400, 1, 1, 1), Augmentation(**settings))
    is_changed = (augmented_images - IMAGES[0]).abs().amax(dim=(1, 2, 3)) > 1e-4
    assert is_changed.float().mean().item() == pytest.approx(expected_changed_fraction, abs=0.08)
    assert len(np.unique(augmented_images.flatten(1).numpy(), axis=0)) >= min_distinct_count


def test_center_crop_matches_torchvision():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 131, 3), np.uint8))
    expected = v2.CenterCrop(28)(v2.Resize(32)(image))
    assert_allclose(Resize(28, 0.875, "bilinear")(image).astype(int), np.asarray(expected), atol=1)


@pytest.mark.parametrize("settings", ['loss = "supcon"', 'optimizer = "sgd"'])
def test_interrupted_training_resumes_to_identical_weights(tmp_path, monkeypatch, settings):
    model_toml = SMALL_MODEL_TOML.replace("epochs = 12", "epochs = 4") + settings
    baseline_path = write_image_study(tmp_path / "baseline", model_toml, count=20)
    interrupted_path = write_image_study(tmp_path / "interrupted", model_toml, count=20)
    open_study(baseline_path).model_run()
    original_write_weights = checkpoints.write_weights
    saved_epoch_counts = []

    def interrupt_after_second_write(path, tensors, header):
        original_write_weights(path, tensors, header)
        saved_epoch_counts.append(len(header.history))
        if len(saved_epoch_counts) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "write_weights", interrupt_after_second_write)
    with pytest.raises(KeyboardInterrupt):
        open_study(interrupted_path).model_run()
    assert analysis.training_curves(open_study(interrupted_path))["epoch"].tolist() == [1, 2]

    open_study(interrupted_path).model_run()
    assert saved_epoch_counts == [1, 2, 3, 4, 4]
    torch.testing.assert_close(weights_of(interrupted_path), weights_of(baseline_path), rtol=0, atol=0)


def test_checkpoints_are_written_by_elapsed_time_and_not_every_epoch(tmp_path, monkeypatch):
    study_path = write_image_study(tmp_path, SMALL_MODEL_TOML.replace("epochs = 12", "epochs = 7"), count=10)
    clock = SimpleNamespace(seconds=0)
    original_write_weights = checkpoints.write_weights
    saved_epoch_counts = []

    def advance_clock():
        clock.seconds += 11

    def record_write(path, tensors, header):
        original_write_weights(path, tensors, header)
        saved_epoch_counts.append(len(header.history))

    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(loop, "yield_torch_lock", advance_clock)  # called once per step, and each epoch has one step
    monkeypatch.setattr(checkpoints, "write_weights", record_write)
    open_study(study_path).model_run()
    assert saved_epoch_counts == [3, 6, 7]  # two checkpoints and the final weights


def test_diverging_loss_raises_with_remedy(image_study):
    append_to_study(image_study, 'optimizer = "sgd"\nlearning_rate = 1e6')
    with pytest.raises(OodscopeError, match=r"diverged in epoch .* Lower learning_rate"):
        open_study(image_study).table()


def write_random_backbone(directory, backbone):
    """Save random weights for the timm model `backbone`, and return the TOML of a model "m" that loads them."""
    options = {"img_size": 32} if "vit" in backbone else {}
    weights_toml = own_weights(directory, timm.create_model(backbone, **options))
    return f"[models.m]\nbackbone = '{backbone}'\n{weights_toml}"


@pytest.mark.parametrize(
    ("backbone", "settings"),
    [
        ("test_resnet", "fit = 'probe'"),
        ("test_resnet", "fit = 'head'\nmax_steps = 60"),
        ("test_resnet", "fit = 'head'\nloss = 'cross-entropy'\nmax_steps = 60"),
        ("test_resnet", "fit = 'finetune'\nloss = 'supcon'\nlearning_rate = 3e-3\nmax_steps = 40"),
        ("test_resnet", "fit = 'finetune'\nblocks = 3\nlearning_rate = 3e-3\nmax_steps = 40"),
        ("test_vit", "fit = 'finetune'\nblocks = 2\nlearning_rate = 3e-3\nmax_steps = 80"),
        ("test_convnext", "fit = 'finetune'\nblocks = 3\nlearning_rate = 1e-3\nmax_steps = 80"),
    ],
    ids=["probe", "head", "head-cross-entropy", "finetune-supcon", "resnet-blocks", "vit-blocks", "convnext-blocks"],
)
@pytest.mark.slow
def test_strategy_learns_classes_and_network_matches_cached_outputs(tmp_path, backbone, settings):
    pool = open_study(write_image_study(tmp_path, write_random_backbone(tmp_path, backbone) + settings)).pool()
    assert pool.run.accuracy > 0.5
    # With these parameters ODIN equals MSP, but it runs the whole network instead of reading cached features.
    assert_allclose(pool.scores("odin(epsilon=0, temperature=1)"), pool.scores("msp"), atol=5e-3)
    subject = analysis.Subject.of_picture(pool, pool.id_set.load_image(3))
    assert_allclose(subject.outputs.features[0], pool.outputs.features[3], atol=2e-3)
    assert subject.score(pool.run.default_detector) == pytest.approx(pool.scores()[3], abs=2e-3)


@pytest.mark.slow
def test_seeds_train_different_heads_on_shared_embeddings(tmp_path):
    model_toml = write_random_backbone(tmp_path, "test_resnet")
    study_path = write_image_study(tmp_path, f"{model_toml}fit = 'head'\nmax_steps = 3\nseeds = [4, 5]", count=10)
    results = open_study(study_path)
    pool = results.pool(seed=5)
    assert not np.allclose(results.pool(seed=4).scores("knn-distance"), pool.scores("knn-distance"))

    append_to_study(study_path, model_toml.replace("[models.m]", "[models.probe]") + "fit = 'probe'")
    frozen_scores = open_study(study_path).pool(model="probe").scores("knn-distance")
    assert_allclose(pool.scores("knn-combined(weight=0)"), pool.scores("knn-distance") + frozen_scores, atol=1e-6)
    embedding_count = sum(len(np.load(path)) for path in (tmp_path / "cache/embeddings").rglob("*.npy"))
    assert embedding_count == sum(map(len, results.sets.values()))


def test_head_falls_back_to_frozen_features_without_labels(tmp_path):
    study_path = write_image_study(tmp_path, write_random_backbone(tmp_path, "test_resnet") + "fit = 'head'", count=10)
    run = open_study(replace_in_study(study_path, 'train = "train"', 'train = "incoming"')).model_run()
    assert "knn-distance" in run.detectors
    assert "logits" in run.unsupported_detectors["msp"]


@torch.no_grad()
def compute_expected_logits(network, image_set):
    """Run `network` on `image_set`, with torchvision's equivalent of PREPROCESSING."""
    preprocess = v2.Compose(
        [
            v2.Resize(32, v2.InterpolationMode.BICUBIC),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4]),
        ]
    )
    inputs = torch.stack([preprocess(image_set.load_image(index)) for index in range(len(image_set))])
    return network.eval()(inputs)


CHECKPOINT_MODEL_TOML = f"[models.m]\nbackbone = 'torchvision:resnet18'\nweights = 'checkpoint.pt'\n{PREPROCESSING}"


def test_logits_match_user_checkpoint_after_each_change(tmp_path):
    study_path = write_image_study(tmp_path, CHECKPOINT_MODEL_TOML, count=4)
    for _ in ("initial weights", "replaced weights"):
        network = torchvision.models.resnet18(num_classes=4)
        # DataParallel saves each key with this prefix.
        torch.save({"epoch": 3, "state_dict": network.state_dict(prefix="module.")}, tmp_path / "checkpoint.pt")
        results = open_study(study_path)
        outputs = results.model_run().get_outputs(results.sets["id"])
        assert_allclose(outputs.logits, compute_expected_logits(network, results.sets["id"]), atol=1e-4)

    torch.save(PickleCanary(tmp_path / "unpickled"), tmp_path / "checkpoint.pt")
    with pytest.raises(OodscopeError, match="holds more than tensors"):
        open_study(study_path)
    assert not (tmp_path / "unpickled").exists()


FACTORY_SOURCE = """
from pathlib import Path
import torch
from torch import nn

def build_network():
    torch.manual_seed(int(Path(__file__).with_name("seed.txt").read_text()))
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 9), nn.ReLU(), nn.Linear(9, 4))
"""


def test_logits_match_user_factory_after_its_weights_change(tmp_path):
    module_path = tmp_path / "factory.py"
    module_path.write_text(FACTORY_SOURCE)
    build_network = runpy.run_path(str(module_path))["build_network"]
    study_path = write_image_study(tmp_path, f"[models.m]\nbackbone = 'factory:build_network'\n{PREPROCESSING}", 4)
    for seed in (0, 1):
        (tmp_path / "seed.txt").write_text(str(seed))
        results = open_study(study_path)
        outputs = results.model_run().get_outputs(results.sets["id"])
        assert outputs.feature_dim == 9
        assert_allclose(outputs.logits, compute_expected_logits(build_network(), results.sets["id"]), atol=1e-4)


@pytest.mark.parametrize(
    "study_path", sorted(EXAMPLES_DIRECTORY.glob("*/*.toml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_example_study_is_valid(study_path):
    has_prepare_script = study_path.with_name("prepare.py").exists()
    allowed_prefixes = ("datasets/",) if has_prepare_script else ("data/", "datasets/roman")
    for _, spec in read_study(study_path).sets.values():
        assert spec.path in BUILTIN_DATASET_NAMES or spec.path.startswith(allowed_prefixes)


@pytest.mark.parametrize(
    ("example", "model_name", "expected_feature_dim"),
    [
        ("typicality", "contrastive", 128),
        ("typicality", "cross-entropy", 128),
        ("basics", "resnet50", 2048),
        ("basics", "swin", 768),
    ],
)
@pytest.mark.slow
def test_example_model_trains_for_two_steps(tmp_path, example, model_name, expected_feature_dim):
    settings = tomllib.loads((EXAMPLES_DIRECTORY / example / "cifar100.toml").read_text())["models"][model_name]
    settings |= {"max_steps": 2, "batch_size": 4, "seeds": [0]}
    if example == "basics":  # Use a smaller Swin, smaller images, and random weights that need no download.
        settings["backbone"] = settings["backbone"].replace("swin_base", "swin_tiny")
        settings["image_size"] = 64
        options = {"img_size": 64} if model_name == "swin" else {}
        network = timm.create_model(settings["backbone"].removeprefix("timm:"), **options)
        save_file(network.state_dict(), tmp_path / "w.safetensors")
        settings |= {"weights": "w.safetensors", "mean": [0.5] * 3, "std": [0.25] * 3}
    study_path = write_image_study(tmp_path, tomlkit.dumps({"models": {model_name: settings}}), count=2)
    results = open_study(replace_in_study(study_path, 'audit.incoming = "incoming"', ""))
    assert results.pool().outputs.feature_dim == expected_feature_dim
    assert results.table()["auroc"].between(0, 1).all()


class NormBeforeConv(torch.nn.Module):
    """Registers its convolution before its batch norm, but runs them in the opposite order."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 3, 3)
        self.norm = torch.nn.BatchNorm2d(3)

    def forward(self, images):
        return self.conv(self.norm(images)).flatten(1)


@pytest.mark.parametrize(
    ("build_network", "expected_norm_count"), [(torchvision.models.resnet18, 0), (NormBeforeConv, 1)]
)
def test_batch_norm_folding_preserves_outputs(build_network, expected_norm_count):
    network = build_network()
    with torch.no_grad():
        network(3 * IMAGES + 1)  # Give the batch norms non-trivial running statistics.
        optimized_network = optimize_for_inference(network.eval(), "float32", 32)
        assert_allclose(optimized_network(IMAGES), network(IMAGES), atol=1e-4)
    norm_count = sum(isinstance(module, torch.nn.BatchNorm2d) for module in optimized_network.modules())
    assert norm_count == expected_norm_count


def run_and_count_flops(network):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        outputs = run_with_layer_outputs(network, IMAGES)
    return outputs, counter.get_total_flops()


@pytest.mark.parametrize(
    ("pooling", "layer_name", "saves_flops"),
    [
        ("token", "blocks.0", True),
        ("avg", "blocks.0", False),
        ("token", "blocks.1.mlp", False),
        ("token", "norm", False),
    ],
)
def test_vit_optimization_skips_only_unused_tokens(pooling, layer_name, saves_flops):
    network = VisionTransformer(32, 8, embed_dim=16, depth=2, num_heads=2, global_pool=pooling, init_values=0.5).eval()
    register_layer_hook(network, (32, 32), layer_name)
    optimized_network = optimize_for_inference(network, "float32", 32)
    expected_outputs, original_flop_count = run_and_count_flops(network)
    actual_outputs, optimized_flop_count = run_and_count_flops(optimized_network)
    torch.testing.assert_close(actual_outputs, expected_outputs)
    assert (optimized_flop_count < original_flop_count) == saves_flops


def test_insufficient_memory_for_features_raises_before_embedding(tmp_path, monkeypatch, operation_counts):
    study_path = write_image_study(tmp_path, write_head_model(tmp_path))
    monkeypatch.setattr(memory, "MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 70_000)
    with pytest.raises(OodscopeError, match=r'Holding the features of "train" needs .* memory'):
        open_study(study_path).table()
    assert not operation_counts
