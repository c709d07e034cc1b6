"""A model's named layers, compared with forward hooks on its network."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from oodscope import OodscopeError, open_study
from support.factories import write_head_model, write_image_study
from support.networks import assert_close, outputs_of


@torch.no_grad()
def capture_activations(network, module_name, inputs):
    """Return the output of the submodule `module_name` in a forward pass of `network` on `inputs`."""
    activations = []
    with network.get_submodule(module_name).register_forward_hook(
        lambda _, __, output: activations.append(output.clone())
    ):
        network.eval()(inputs)
    return activations[0]


def average_channels_first(feature_maps):
    return feature_maps.mean(dim=(2, 3))


def average_channels_last(feature_maps):
    return feature_maps.mean(dim=(1, 2))


def average_patch_tokens(tokens):
    return tokens[:, 1:].mean(dim=1)


@pytest.mark.parametrize(
    ("backbone", "image_size", "pooling_by_layer"),
    [
        # Inference would normally fold bn1 into conv1, and the ReLU after bn1 overwrites its input.
        ("torchvision:resnet18", 32, dict.fromkeys(["layer2", "conv1", "bn1"], average_channels_first)),
        ("test_vit", 160, {"blocks.2": average_patch_tokens}),
        (
            "swin_tiny_patch4_window7_224",
            224,
            {"layers.1": average_channels_last, "patch_embed.proj": average_channels_first},
        ),
    ],
)
@pytest.mark.slow
def test_layer_equals_spatial_mean_of_module_output(tmp_path, operation_counts, backbone, image_size, pooling_by_layer):
    torch.manual_seed(0)
    if "resnet" in backbone:
        network = torchvision.models.resnet18()
        network(torch.rand(4, 3, image_size, image_size) * 5)  # Give the batch norms non-trivial running statistics.
    else:
        network = timm.create_model(backbone)
    outputs, inputs = outputs_of(tmp_path, backbone, network, image_size, f"layers = {list(pooling_by_layer)}")
    for name, pool_activations in pooling_by_layer.items():
        assert_close(outputs.layers[name], pool_activations(capture_activations(network, name, inputs)))
    assert operation_counts["embedded"] <= 8 + 4 + 4 + 14  # Each image of the four sets is embedded at most once.


@pytest.mark.parametrize(
    ("fit", "extra_settings", "frozen_layers"),
    [("head", "", ["layer1", "layer4"]), ("finetune", "", []), ("finetune", "blocks = 1", ["layer1"])],
)
def test_adding_layers_reads_frozen_or_trained_part_without_retraining(
    tmp_path, operation_counts, fit, extra_settings, frozen_layers
):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet")
    layer_names = ["layer1", "layer4"]
    settings = f"fit = '{fit}'\n{extra_settings}\nmax_steps = 3\nlearning_rate = 0.01\n"
    outputs_without_layers, inputs = outputs_of(tmp_path, "test_resnet", network, 32, settings)
    outputs, _ = outputs_of(tmp_path, "test_resnet", network, 32, f"{settings}layers = {layer_names}")
    assert operation_counts["trained"] == 1
    assert_allclose(outputs.features, outputs_without_layers.features, atol=1e-5)
    for name in layer_names:
        pretrained_layer = average_channels_first(capture_activations(network, name, inputs))
        is_unchanged = np.allclose(outputs.layers[name], pretrained_layer, atol=1e-4)
        assert is_unchanged == (name in frozen_layers), name
    if fit == "finetune":  # The features are the spatial mean of the last layer.
        assert_allclose(outputs.layers["layer4"], outputs.features, atol=1e-5)


def test_neighbor_search_by_layer_supports_pool_and_new_image(tmp_path):
    pool = open_study(write_image_study(tmp_path, write_head_model(tmp_path) + "layers = ['5']", count=6)).pool()
    layer_widths = {name: values.shape[1] for name, values in pool.outputs.layers.items()}
    assert layer_widths == {"pixels": 22, "5": 32, "frozen": 128, "early": 16, "middle": 32, "late": 128}

    expected = np.sort(cdist(pool.outputs.layers["5"], pool.reference.train.layers["5"], "cosine"), axis=1)
    assert_allclose(pool.reference.neighbors(pool.outputs, layer="5").distances, expected, atol=1e-6)
    image_outputs = pool.run.compute_image_outputs([pool.id_set.load_image(2)])
    assert_allclose(pool.reference.neighbors(image_outputs, layer="5").distances[0], expected[2], atol=1e-5)
    with pytest.raises(OodscopeError, match='has no layer "6"'):
        pool.reference.neighbors(image_outputs, layer="6")


@pytest.mark.parametrize(
    ("layer_name", "message"),
    [
        ("layer_2", 'no layer "layer_2". Did you mean "layer2"'),
        ("layer1.0.relu", "must run once for each image"),
        ("frozen", "is reserved"),
    ],
)
def test_invalid_layer_is_rejected_before_embedding(tmp_path, operation_counts, layer_name, message):
    with pytest.raises(OodscopeError, match=message):
        outputs_of(tmp_path, "torchvision:resnet18", torchvision.models.resnet18(), 32, f"layers = ['{layer_name}']")
    assert not operation_counts
