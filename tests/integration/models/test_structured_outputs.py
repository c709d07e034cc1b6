"""A user's network that returns probabilities, a tuple, a dict or another container of tensors."""

import runpy

import pytest
import torch

from oodscope import OodscopeError
from support.networks import assert_close, outputs_of

NETWORK_TEMPLATE = """
from collections import namedtuple
from types import SimpleNamespace

from torch import nn

Pair = namedtuple("Pair", ["auxiliary", "logits"])

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(192, 9)
        self.classifier = nn.Linear(9, 4)
        self.auxiliary = nn.Linear(192, 4)

    def forward(self, images):
        features = self.hidden(images.flatten(1))
        auxiliary = self.auxiliary(images.flatten(1))
        logits = self.classifier(features)
        return {expression}
"""


def compute_outputs(directory, expression):
    """Return a study's outputs for a network that returns `expression`, and the expected features and logits."""
    torch.manual_seed(0)
    module_path = directory / "structured.py"
    module_path.write_text(NETWORK_TEMPLATE.format(expression=expression))
    network = runpy.run_path(str(module_path))["Net"]()
    outputs, inputs = outputs_of(directory, "structured:Net", network, 8)
    features = network.hidden(inputs.flatten(1))
    return outputs, features, network.classifier(features)


@pytest.mark.parametrize(
    "expression",
    [
        "logits.softmax(1)",
        "logits.log_softmax(1)",
        "logits, features",
        "[features, images, logits, None]",
        "logits.softmax(1), logits",
        "{'auxiliary': auxiliary, 'logits': logits}",
        "Pair(auxiliary, logits)",
        "SimpleNamespace(features=features, scores=logits)",
    ],
)
def test_logits_and_features_are_identified(tmp_path, expression):
    outputs, features, logits = compute_outputs(tmp_path, expression)
    assert_close(outputs.features, features)
    assert_close(outputs.logits, logits)


def test_named_features_are_not_treated_as_logits(tmp_path):
    outputs, features, _ = compute_outputs(tmp_path, "{'pooler_output': features[..., None, None], 'maps': images}")
    assert_close(outputs.features, features)
    assert outputs.logits is None


def test_ambiguous_tuple_is_rejected(tmp_path):
    with pytest.raises(OodscopeError, match=r'0 with 4 columns, 1 with 4 columns.*key "logits"'):
        compute_outputs(tmp_path, "auxiliary, logits")
