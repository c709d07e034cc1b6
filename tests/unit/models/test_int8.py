"""Int8 quantization of linear layers."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

from oodscope import OodscopeError, open_study
from oodscope.models.inference import int8
from oodscope.models.inference.optimization import optimize_for_inference
from support.factories import write_image_study


@pytest.fixture
def transformer():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return timm.create_model("vit_tiny_patch16_224", img_size=64, depth=4, num_classes=0).eval()


@pytest.mark.parametrize("has_int8_instructions", sorted({False, int8.supports_int8()}))
def test_int8_linear_equals_product_of_quantized_values(monkeypatch, has_int8_instructions):
    monkeypatch.setattr(int8, "supports_int8", lambda: has_int8_instructions)
    rng = np.random.default_rng(0)
    linear = nn.Linear(96, 40)
    inputs = rng.normal(size=(3, 7, 96)) * rng.lognormal(0, 2, (3, 7, 1))
    # Maximal inputs and weights of one sign would overflow a 16-bit sum of two products.
    inputs[0, 0] = 5
    linear.weight.data[0] = 0.3
    inputs[0, 1] = 0

    def quantize(values, level_count):
        step = np.abs(values).max(axis=-1, keepdims=True).clip(1e-12) / level_count
        return np.round(values / step) * step

    weight = linear.weight.numpy(force=True)
    expected = quantize(inputs, 127) @ quantize(weight, 63).T + linear.bias.numpy(force=True)
    with torch.no_grad():
        actual = int8.Int8Linear(linear)(torch.tensor(inputs, dtype=torch.float32))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_int8_features_approximate_float32_and_are_batch_independent(transformer):
    images = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    quantized_model = optimize_for_inference(transformer, "int8", 64)
    assert 0 < 1 - torch.cosine_similarity(quantized_model(images), transformer(images)).min() < 0.005
    torch.testing.assert_close(
        quantized_model(torch.cat([images[:1], 100 * images[1:]]))[0], quantized_model(images)[0]
    )


def test_int8_precision_requires_default_backbone(tmp_path):
    study = write_image_study(tmp_path, '[models.m]\nbackbone = "resnet18"\nprecision = "int8"', count=8)
    with pytest.raises(OodscopeError, match="for the default backbone"):
        open_study(study)
