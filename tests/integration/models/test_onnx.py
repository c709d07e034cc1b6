"""`onnx:` backbones, compared with the torch networks or the NumPy formulas that they were made from."""

import json

import numpy as np
import pytest
import torch
import torchvision
from numpy.testing import assert_allclose
from safetensors.torch import save_file

from oodscope import OodscopeError, load_guard, open_study
from support.factories import write_image_study
from support.photo_studies import read_id_outputs, write_photo_study

pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

NORMALIZATION = "mean = [0.5, 0.4, 0.3]\nstd = [0.2, 0.3, 0.4]\n"
MODEL_TOML = f'backbone = "model.onnx"\n{NORMALIZATION}'
WEIGHT = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
BIAS = np.arange(5, dtype=np.float32)
CHANNELS_FIRST_POOLING = "pooled = GlobalAveragePool(images) means = Flatten(pooled)"
GEMM_CLASSIFIER = f"{CHANNELS_FIRST_POOLING} output = Gemm(means, weight, bias)"


def write_graph(directory, body, input_type="float[N, 3, H, W]", output_name="output", metadata=None):
    """Write model.onnx from ONNX's text syntax. `body` may use `weight`, `kernel` and `bias`."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> graph ({input_type} images) => (float[A, B] {output_name}) {{{body}}}'
    )
    tensors = {"weight": WEIGHT, "kernel": WEIGHT.T[:, :, None, None], "bias": BIAS}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in tensors.items())
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, directory / "model.onnx")


@pytest.mark.slow
def test_resnet18_export_gives_flags_of_torch_original(tmp_path):
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=4).eval()
    save_file(network.state_dict(), tmp_path / "resnet.safetensors")
    torch.onnx.export(network, (torch.zeros(1, 3, 32, 32),), tmp_path / "model.onnx")
    torch_model = f'backbone = "torchvision:resnet18"\nweights = "resnet.safetensors"\nimage_size = 32\n{NORMALIZATION}'
    results = open_study(write_image_study(tmp_path, f"[models.torch]\n{torch_model}[models.onnx]\n{MODEL_TOML}", 8))
    expected, actual = (results.flag(model=name).ranking.sort_values("position") for name in ("torch", "onnx"))
    assert expected["flagged"].nunique() == 2
    assert actual["flagged"].tolist() == expected["flagged"].tolist()
    assert_allclose(actual["score"], expected["score"], rtol=1e-2, atol=1e-2)

    expected, actual = (results.model_run(name).get_outputs(results.sets["id"]) for name in ("torch", "onnx"))
    assert_allclose(actual.logits, expected.logits, atol=1e-4)
    for actual_grid, expected_grid in zip(actual.patches(0), expected.patches(0), strict=True):
        assert_allclose(actual_grid, expected_grid, atol=1e-4)

    results.save_guard(tmp_path / "guard", model="onnx")
    (tmp_path / "model.onnx.data").unlink()
    guard = load_guard(tmp_path / "guard")
    scores = guard.check([tmp_path / "id" / name for name in results.sets["id"].image_names])["score"]
    assert_allclose(scores, guard.id_scores, rtol=1e-3, atol=1e-3)
    with pytest.raises(OodscopeError, match=r"model\.onnx\.data, which does not exist"):
        open_study(tmp_path / "study.toml")


@pytest.mark.parametrize(
    ("body", "input_type"),
    [
        (GEMM_CLASSIFIER, "float[4, 3, 24, 32]"),
        (
            "means = ReduceMean<axes = [1, 2], keepdims = 0>(images) product = MatMul(means, weight) "
            "sum = Add(bias, product) output = Softmax(sum)",
            "float[N, 24, 32, 3]",
        ),
        (
            "pooled = GlobalAveragePool(images) maps = Conv(pooled, kernel, bias) output = Flatten(maps)",
            "float[1, 3, 24, 32]",
        ),
    ],
)
def test_features_and_logits_match_formula(tmp_path, body, input_type):
    write_graph(tmp_path, body, input_type, metadata={"names": str(dict(enumerate(["e", "dog", "c", "cat", "a"])))})
    run, outputs, images = read_id_outputs(write_photo_study(tmp_path, MODEL_TOML))
    channel_means = np.array([np.mean(image.resize((32, 24)), axis=(0, 1)) for image in images]) / 255
    features = (channel_means - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.4]
    assert_allclose(outputs.features, features, atol=5e-3)
    assert_allclose(outputs.logits, features @ WEIGHT + BIAS, atol=1e-2)
    assert run.classes == ["e", "dog", "c", "cat", "a"]


def test_detector_that_needs_gradients_is_skipped(tmp_path):
    write_graph(tmp_path, GEMM_CLASSIFIER)
    study_path = write_image_study(
        tmp_path, f"[models.m]\n{MODEL_TOML}image_size = 8\n[detectors]\nuse = ['msp', 'odin']", 2
    )
    assert open_study(study_path).table()["detector"].tolist() == ["msp"]


@pytest.mark.slow
def test_configuration_beside_model_gives_preprocessing_and_classes(tmp_path):
    transformers = pytest.importorskip("transformers")
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    processor.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate("vwxyz"))}))
    write_graph(tmp_path, GEMM_CLASSIFIER)
    run, outputs, images = read_id_outputs(write_photo_study(tmp_path, 'backbone = "onnx:model.onnx"'))
    assert_allclose(outputs.features, processor(images, return_tensors="pt").pixel_values.mean((2, 3)), atol=1e-5)
    assert run.classes == list("vwxyz")


@pytest.mark.parametrize(
    ("graph_options", "settings", "message"),
    [
        ({}, "", "preprocessing is unknown. Add image_size to"),
        ({"input_type": "float[N, 3, 16, 16]"}, "image_size = 8", r"cannot run on an input of shape \(2, 3, 8, 8\)"),
        ({"input_type": "float[N, 1, 8, 8]", "body": "output = Flatten(images)"}, "", "must take floating-point RGB"),
        ({"body": "output = Relu(images)"}, "image_size = 8", "Detection and segmentation are not supported"),
        ({"body": f"{CHANNELS_FIRST_POOLING} output = Softmax(means)"}, "image_size = 8", "returns probabilities"),
        ({"body": f"{CHANNELS_FIRST_POOLING} logits = Relu(means)", "output_name": "logits"}, "", "one linear"),
        ({"body": "output = Unknown(images)"}, "", "ONNX Runtime cannot load"),
        ({}, 'fit = "finetune"', "no gradients"),
    ],
)
def test_unsupported_model_is_rejected_with_cause(tmp_path, graph_options, settings, message):
    write_graph(tmp_path, **{"body": GEMM_CLASSIFIER} | graph_options)
    with pytest.raises(OodscopeError, match=message):
        open_study(write_image_study(tmp_path, f"[models.m]\n{MODEL_TOML}{settings}", 2))


def test_truncated_file_is_rejected(tmp_path):
    write_graph(tmp_path, GEMM_CLASSIFIER)
    (tmp_path / "model.onnx").write_bytes((tmp_path / "model.onnx").read_bytes()[:100])
    with pytest.raises(OodscopeError, match="cannot be read as an ONNX model"):
        open_study(write_image_study(tmp_path, f"[models.m]\n{MODEL_TOML}", 2))
