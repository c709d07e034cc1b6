"""Device selection, locking, precision and determinism. The tests that need CUDA are skipped without it."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose

from oodscope import OodscopeError, open_study
from oodscope.models.backbones import preprocessing
from oodscope.models.backbones.factory import build_backbone
from oodscope.models.inference import batches, encoder, network
from oodscope.models.spec import ModelSpec
from oodscope.models.training import checkpoints, loop
from oodscope.numerics.neighbors import exact, torch_scans
from oodscope.runtime import device
from support.factories import SMALL_MODEL_TOML, replace_in_study, write_head_model, write_image_study
from support.networks import outputs_of, own_weights, weights_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture
def tf32_and_cudnn_benchmark():
    """Enable TF32 and cuDNN's autotuner, as a user's program may. monkeypatch cannot restore these settings."""
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    original_precision = matmul.fp32_precision
    original_benchmark = cudnn.benchmark
    matmul.fp32_precision = "tf32"
    cudnn.benchmark = True
    yield
    matmul.fp32_precision = original_precision
    cudnn.benchmark = original_benchmark


def get_cuda_settings():
    return {
        "matmul_precision": torch.backends.cuda.matmul.fp32_precision,
        "conv_precision": torch.backends.cudnn.conv.fp32_precision,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "flash_attention": torch.backends.cuda.flash_sdp_enabled(),
    }


def test_device_variable_forces_cpu_and_rejects_unavailable_device(monkeypatch):
    get_uncached_device = device.get_device.__wrapped__
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("OODSCOPE_DEVICE", "cpu")
    assert get_uncached_device().type == "cpu"
    monkeypatch.setenv("OODSCOPE_DEVICE", "gpu")
    with pytest.raises(OodscopeError, match=r'"gpu", but this machine offers: .*mps, cpu'):
        get_uncached_device()


def test_inference_is_serialized_on_mps(trained_study, monkeypatch):
    pool = open_study(trained_study).pool()
    image = pool.id_set.load_image(0)
    pool.run.compute_image_outputs([image])  # Load the network before the device is mocked.
    original_run_inference = network.run_inference
    active_thread_ids = set()
    active_thread_counts = []

    def record_concurrency(*arguments):
        active_thread_ids.add(threading.get_ident())
        time.sleep(0.05)
        active_thread_counts.append(len(active_thread_ids))
        active_thread_ids.remove(threading.get_ident())
        return original_run_inference(*arguments)

    monkeypatch.setattr(network, "run_inference", record_concurrency)
    # Only `runtime.device`, which acquires the lock, sees the mock. The tensors stay on the real device.
    real_device = device.get_device()
    monkeypatch.setattr(preprocessing, "copy_to_device", lambda tensor: tensor.to(real_device))
    monkeypatch.setattr(batches, "use_autocast", lambda _: torch.no_grad())
    monkeypatch.setattr(device, "get_device", lambda: SimpleNamespace(type="mps"))
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(pool.run.compute_image_outputs, [[image]] * 4))
    assert active_thread_counts == [1] * 4


@pytest.mark.usefixtures("tf32_and_cudnn_benchmark")
def test_deterministic_context_overrides_and_restores_cuda_settings(monkeypatch):
    monkeypatch.setattr(device, "get_device", lambda: SimpleNamespace(type="cuda"))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with device.use_deterministic_algorithms():
        assert get_cuda_settings() == {
            "matmul_precision": "ieee",
            "conv_precision": "ieee",
            "deterministic": True,
            "benchmark": False,
            "flash_attention": False,
        }
    assert get_cuda_settings() == {
        "matmul_precision": "tf32",
        "conv_precision": "tf32",
        "deterministic": False,
        "benchmark": True,
        "flash_attention": True,
    }
    # Reading this legacy flag raises if it is inconsistent with the `fp32_precision` settings.
    assert torch.backends.cudnn.allow_tf32


def test_device_out_of_memory_is_reported(cli, tmp_path, monkeypatch):
    def allocate_one_exbibyte(*_):
        return torch.empty(2**60, dtype=torch.uint8, device=device.get_device())

    monkeypatch.setattr(encoder, "run_inference", allocate_one_exbibyte)
    process = cli("table", write_image_study(tmp_path, write_head_model(tmp_path), count=4))
    assert process.returncode == 2
    assert "ran out of memory" in process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_resumed_checkpoint_is_not_memory_mapped_when_replaced(tmp_path, monkeypatch):
    # Windows cannot replace a file that is memory-mapped.
    study_path = replace_in_study(write_image_study(tmp_path, SMALL_MODEL_TOML, count=10), "epochs = 12", "epochs = 3")
    original_write_weights = checkpoints.write_weights
    is_mapped_by_write = []

    def record_mapping_and_interrupt_once(path, tensors, header):
        is_mapped_by_write.append(path.name in Path("/proc/self/maps").read_text())
        original_write_weights(path, tensors, header)
        if len(is_mapped_by_write) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "write_weights", record_mapping_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        open_study(study_path).model_run()
    open_study(study_path).model_run()
    assert is_mapped_by_write == [False] * 4  # three checkpoints and the final weights


@needs_cuda
@pytest.mark.usefixtures("tf32_and_cudnn_benchmark")
def test_cuda_float32_ignores_process_tf32_setting(tmp_path, monkeypatch):
    torch.manual_seed(0)
    resnet = timm.create_model("resnet50", num_classes=4).eval()
    outputs, inputs = outputs_of(tmp_path, "resnet50", resnet, 224, "precision = 'float32'")
    expected_features = resnet.double().forward_features(inputs.double()).mean(dim=(2, 3)).detach().numpy()
    assert np.linalg.norm(outputs.features - expected_features) < 1e-5 * np.linalg.norm(expected_features)

    vectors = np.random.default_rng(0).normal(size=(512, 256)).astype(np.float32)
    monkeypatch.setattr(exact, "_select_scan_builder", lambda _: torch_scans.build_device_scan)
    _, products = exact.find_largest_products(vectors, vectors, k=1)
    assert_allclose(products[:, 0], np.square(vectors).sum(axis=1), rtol=3e-6)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@needs_cuda
def test_cuda_odin_on_resnet50_allocates_under_2_gb(tmp_path):
    torch.manual_seed(0)
    weights_toml = own_weights(tmp_path, timm.create_model("resnet50", num_classes=4))
    study_path = write_image_study(tmp_path, f"[models.m]\nbackbone = 'resnet50'\n{weights_toml}", count=44)
    pool = open_study(replace_in_study(study_path, "image_size = 32", "image_size = 224")).pool()
    pool.scores("msp")
    torch.cuda.reset_peak_memory_stats()
    assert np.isfinite(pool.scores("odin")).all()
    assert torch.cuda.max_memory_allocated() < 2e9


SCRATCH_MODEL_TEMPLATE = """
[models.m]
backbone = "{backbone}"
fit = "scratch"
loss = "supcon"
learning_rate = 1e-4
image_size = {image_size}
batch_size = 16
max_steps = 4
precision = "{precision}"
"""


@needs_cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("backbone", "image_size"),
    [
        ("resnet18", 224),
        ("vit_tiny_patch16_224", 448),
        ("swin_tiny_patch4_window7_224", 224),
        ("torchvision:vgg11", 224),
    ],
)
def test_cuda_training_is_deterministic_and_preserves_rng_state(tmp_path, backbone, image_size, precision):
    model_toml = SCRATCH_MODEL_TEMPLATE.format(backbone=backbone, image_size=image_size, precision=precision)
    first_path = write_image_study(tmp_path / "first", model_toml, count=16)
    second_path = write_image_study(tmp_path / "second", model_toml, count=16)
    initial_rng_state = torch.cuda.get_rng_state()
    open_study(first_path).model_run()
    open_study(second_path).model_run()
    torch.testing.assert_close(weights_of(first_path), weights_of(second_path), rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), initial_rng_state)


@needs_cuda
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("backbone", ["vit_small_patch16_224", "resnet50"])
def test_cuda_embedding_depends_on_batch_only_by_rounding(backbone, precision, tolerance):
    spec = ModelSpec(backbone=backbone, image_size=192, precision=precision)
    image_encoder = encoder.Encoder(spec, lambda: build_backbone(spec, None))
    # Blocks of colour, because the features of white noise are almost the same for every image.
    pixels = np.random.default_rng(0).integers(0, 256, (1000, 2, 2, 3), np.uint8).repeat(96, axis=1).repeat(96, axis=2)
    expected = image_encoder.embed(precision, pixels.__getitem__, np.arange(len(pixels)), lambda _: None)
    for indices in (np.array([7]), np.arange(5, 1000, 31), np.arange(1000)[::-1]):
        actual = image_encoder.embed(precision, pixels.__getitem__, indices, lambda _: None)
        for name, values in expected.items():
            errors = np.linalg.norm(actual[name] - values[indices], axis=1) / np.linalg.norm(values[indices], axis=1)
            assert errors.max() < tolerance


@needs_cuda
def test_cuda_training_waits_for_device_per_epoch_and_not_per_step(tmp_path, monkeypatch):
    model_toml = SCRATCH_MODEL_TEMPLATE.format(backbone="resnet18", image_size=32, precision="bfloat16")
    model_toml += "augment = { crop = 0.2, flip = 0.5, jitter = [0.4, 0.4, 0.4, 0.1], greyscale = 0.2, blur = 0.5 }"
    step_count = 0

    def forbid_synchronization_in_middle_steps():
        nonlocal step_count
        step_count += 1
        torch.cuda.set_sync_debug_mode("error" if step_count < 3 else "default")

    monkeypatch.setattr(loop, "yield_torch_lock", forbid_synchronization_in_middle_steps)
    try:
        open_study(write_image_study(tmp_path, model_toml, count=64)).model_run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step_count == 4
