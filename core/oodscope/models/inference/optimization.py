"""Inference optimizations for a frozen network: batch norm folding, token pruning and lower precision."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from oodscope.data.decoding.resize import ImageSize
from oodscope.models.backbones.layers import make_probe_images
from oodscope.models.inference.int8 import quantize_to_int8
from oodscope.runtime.device import get_device, move_to_device

_MAX_RELATIVE_ERROR = 1e-3


def optimize_for_inference(network: nn.Module, precision: str, image_size: ImageSize) -> nn.Module:
    """Return a faster copy of `network`, with its weights converted to `precision`."""
    optimized = copy.deepcopy(network)
    is_folded = _fold_batch_norms(optimized)
    is_pruned = _prune_unused_tokens(optimized)
    # Folding assumes that modules run in their declared order, which is not guaranteed, so the output is verified.
    if (is_folded or is_pruned) and not _has_same_output(optimized, network, image_size):
        optimized = copy.deepcopy(network)
    for layer in optimized.modules():
        if precision == "bfloat16" and type(layer) in (nn.Conv2d, nn.Linear):
            layer.bfloat16()
    optimized = move_to_device(optimized)
    if precision == "int8":
        quantize_to_int8(optimized)
    return optimized


@torch.no_grad()
def _has_same_output(optimized: nn.Module, original: nn.Module, image_size: ImageSize) -> bool:
    images = make_probe_images(image_size).to(get_device())
    expected = original(images)
    return bool((optimized(images) - expected).norm() < _MAX_RELATIVE_ERROR * expected.norm())


def _fold_batch_norms(network: nn.Module) -> bool:
    """Fold each batch norm into the convolution declared before it, and return whether any was folded."""
    is_changed = False
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d:
                continue
            is_hooked = conv._forward_hooks or norm._forward_hooks  # a hooked layer's output must not change
            if conv.out_channels == norm.num_features and not is_hooked:
                parent.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
                parent.set_submodule(norm_name, nn.Identity())
                is_changed = True
    return is_changed


class _ClassTokenBlock(nn.Module):
    """A timm transformer block that keeps only the class token after attention."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        attention_output = block.attn(block.norm1(tokens))
        class_token = tokens[:, :1] + block.ls1(attention_output[:, :1])
        mlp_output = block.mlp(block.norm2(class_token))
        return class_token + block.ls2(mlp_output)


def _prune_unused_tokens(network: nn.Module) -> bool:
    """Skip the last MLP for the patch tokens of a class-token ViT (5% of its work), and return whether it applied."""
    is_changed = False
    for model in list[Any](network.modules()):
        if type(model).__name__ != "VisionTransformer" or getattr(model, "global_pool", None) != "token":
            continue
        last_block = model.blocks[-1]
        is_hooked = any(module._forward_hooks for module in (*last_block.modules(), model.blocks, model.norm))
        if type(last_block).__name__ == "Block" and not is_hooked:
            model.blocks[-1] = _ClassTokenBlock(last_block)
            is_changed = True
    return is_changed
