"""Support for checkpoints of torchvision's Inception v3 and GoogLeNet, which do not record `transform_input`."""

from typing import Any

import torch
from torch import Tensor

# The running variance of a batch norm is reliable only after this many updates.
_MIN_TRACKED_BATCH_COUNT = 30
_MAX_LOG_VARIANCE_RATIO = 0.7


def remove_auxiliary_classifiers(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` without the auxiliary classifiers, which are used only in training."""
    return {name: tensor for name, tensor in state.items() if not name.startswith(("aux1.", "aux2.", "AuxLogits."))}


@torch.no_grad()
def detect_transform_input(model: Any, images: Tensor) -> bool:
    """Return whether `model` was trained with `transform_input`, given a sample of normalized training `images`.

    That option divides the input variance by about five, and the first batch norm records the variance of its input.
    Without clear evidence the result is True, because torchvision enables the option for pretrained weights.
    """
    first_block = next(model.children())

    def compute_variance_mismatch(transform_input: bool) -> float:
        model.transform_input = transform_input
        variance = first_block.conv(model._transform_input(images)).var(dim=(0, 2, 3))
        return float((variance / first_block.bn.running_var).log().abs().median())

    if first_block.bn.num_batches_tracked < _MIN_TRACKED_BATCH_COUNT:
        return True
    mismatch_without = compute_variance_mismatch(transform_input=False)
    mismatch_with = compute_variance_mismatch(transform_input=True)
    return not mismatch_without < min(mismatch_with, _MAX_LOG_VARIANCE_RATIO)
