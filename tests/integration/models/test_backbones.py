"""Each backbone's features are its classifier's inputs, and its logits equal those of a plain forward pass."""

import runpy

import pytest
import timm
import torch
import torchvision
from numpy.testing import assert_allclose

from oodscope.experiment import Workspace
from oodscope.runtime import device
from support.factories import write_image_study
from support.networks import assert_close, inputs_of, outputs_of

# `Tensor.view` fails on the channels-last memory format.
VIEW_NETWORK_SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 5, 4)
        self.linear = nn.Linear(36, 4)

    def forward(self, images):
        feature_maps = self.conv(images).relu()
        return self.linear(feature_maps.view(feature_maps.size(0), -1))
"""


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("backbone", "image_size", "has_logits"),
    [
        ("resnetv2_18", 32, True),
        ("dla46x_c", 32, True),
        ("levit_128s", 224, True),
        ("deit_tiny_distilled_patch16_224", 224, False),
    ],
)
@pytest.mark.slow
def test_timm_features_equal_pre_logits(tmp_path, backbone, image_size, has_logits):
    network = timm.create_model(backbone, num_classes=4).eval()
    outputs, inputs = outputs_of(tmp_path, backbone, network, image_size)
    assert_close(outputs.features, network.forward_head(network.forward_features(inputs), pre_logits=True))
    if has_logits:
        assert_close(outputs.logits, network(inputs))
    else:
        assert outputs.logits is None


def test_squeezenet_features_precede_convolutional_classifier(tmp_path):
    network = torchvision.models.squeezenet1_1().eval()
    outputs, inputs = outputs_of(tmp_path, "torchvision:squeezenet1_1", network, 64)
    assert_close(outputs.features, network.features(inputs).mean(dim=(2, 3)))


def test_clip_projection_is_not_treated_as_classifier(tmp_path):
    backbone = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"
    outputs, _ = outputs_of(tmp_path, backbone, timm.create_model(backbone, img_size=32), 32)
    assert outputs.logits is None


def test_network_that_calls_view_supports_inference_and_finetuning(tmp_path):
    module_path = tmp_path / "lenet.py"
    module_path.write_text(VIEW_NETWORK_SOURCE)
    network = runpy.run_path(str(module_path))["Net"]()
    outputs, inputs = outputs_of(tmp_path, "lenet:Net", network, 16)
    assert_close(outputs.logits, network(inputs))
    finetuned_outputs, _ = outputs_of(tmp_path, "lenet:Net", network, 16, "fit = 'finetune'\nmax_steps = 2")
    assert finetuned_outputs.features.shape == (4, 36)


def fit_batch_norm_statistics(network, inputs):
    """Set the running statistics of an Inception network's main branch to those of `inputs`, as training would."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # One update replaces the statistics. `transform_input` is detected only after 30 updates or more.
            module.momentum = 1
            module.num_batches_tracked.fill_(39)
    # The auxiliary classifiers fail on small images.
    auxiliary_classifiers = {name: module for name, module in network.named_children() if "aux" in name.lower()}
    network.aux_logits = False
    for name in auxiliary_classifiers:
        setattr(network, name, None)
    with torch.no_grad():
        network(inputs)
    for name, module in auxiliary_classifiers.items():
        setattr(network, name, module)


@pytest.mark.parametrize(
    ("backbone", "image_size", "transform_input", "aux_logits"),
    [("googlenet", 32, True, False), ("googlenet", 32, False, True), ("inception_v3", 80, True, True)],
)
@pytest.mark.slow
def test_inception_checkpoint_logits_match_forward_pass(tmp_path, backbone, image_size, transform_input, aux_logits):
    network = torchvision.models.get_model(
        backbone, num_classes=4, transform_input=transform_input, aux_logits=aux_logits, init_weights=False
    )
    train_set = Workspace(write_image_study(tmp_path, count=2)).sets["train"]
    fit_batch_norm_statistics(network, inputs_of(train_set, image_size))
    outputs, inputs = outputs_of(tmp_path, f"torchvision:{backbone}", network.eval(), image_size)
    assert_close(outputs.logits, network(inputs))


def test_user_checkpoint_runs_in_float32_on_bfloat16_hardware(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "select_precision", lambda: "bfloat16")
    network = timm.create_model("test_resnet", num_classes=4).eval()
    outputs, inputs = outputs_of(tmp_path, "test_resnet", network, 32)
    assert_allclose(outputs.logits, network(inputs).detach(), atol=1e-5)
