"""Splitting of a backbone before its last blocks, so that the activations at the split can be cached.

The attribute names `_TruncatedNetwork.network` and `_PoolingHead.model` are part of the keys in users' weights files.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from oodscope.models.backbones.factory import Backbone
from oodscope.models.backbones.layers import PROBE_BATCH_SIZE
from oodscope.runtime.errors import ConfigError


class _EarlyExit(Exception):
    """Ends a forward pass, with the activations at that point as its argument."""


class _ExitPoint(nn.Module):
    def forward(self, activations: Tensor) -> Tensor:
        raise _EarlyExit(activations)


class _TruncatedNetwork(nn.Module):
    """Runs `network` up to its first `_ExitPoint`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        try:
            return self.network(images)
        except _EarlyExit as early_exit:
            return early_exit.args[0]


class _PoolingHead(nn.Module):
    """The normalization and pooling that a timm or torchvision model applies after its last block."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, activations: Tensor) -> Tensor:
        if not hasattr(self.model, "forward_head"):
            return activations.mean(dim=(2, 3))
        for name in ("norm", "norm_pre"):
            activations = getattr(self.model, name, nn.Identity())(activations)
        return self.model.forward_head(activations)


def split_backbone_at_block(backbone: Backbone, block_count: int, name: str) -> tuple[nn.Module, nn.Module]:
    """Return copies of the frozen trunk and of the last `block_count` blocks (stages in Swin, ConvNeXt and ResNet)."""
    network = copy.deepcopy(backbone.network)
    model = network[1]
    block_names = _list_block_names(model)
    unsupported_error = ConfigError(f'"{name}" cannot be split between blocks. Omit `blocks` to fine-tune all of it.')
    if not block_names:
        raise unsupported_error
    if block_count > len(block_names):
        raise ConfigError(f'blocks = {block_count}, but "{name}" has {len(block_names)}.')
    tail_blocks = []
    for block_name in block_names[-block_count:]:
        tail_blocks.append(model.get_submodule(block_name))
        model.set_submodule(block_name, _ExitPoint())
    # The head's copy of the model has no blocks, so the frozen ones are not saved with the trained weights.
    head_model = copy.deepcopy(model)
    for block_name in block_names:
        head_model.set_submodule(block_name, nn.Identity())
    trunk = _TruncatedNetwork(network)
    tail = nn.Sequential(*tail_blocks, _PoolingHead(head_model))
    images = torch.rand(PROBE_BATCH_SIZE, 3, *backbone.resize.shape)
    try:
        with torch.no_grad():
            torch.testing.assert_close(tail(trunk(images)), backbone.network(images), atol=1e-3, rtol=1e-3)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise unsupported_error from error
    return trunk, tail


def _list_block_names(model: nn.Module) -> list[str]:
    for container in ("blocks", "stages", "layers"):
        if hasattr(model, container):
            return [f"{container}.{name}" for name, _ in model.get_submodule(container).named_children()]
    return [name for name, _ in model.named_children() if name.startswith("layer")]
