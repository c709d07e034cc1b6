"""Tensor conversion and normalization of input images. Every set is preprocessed identically."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.runtime.device import copy_to_device, get_memory_format
from oodscope.runtime.lazy_array import Array


def to_tensor(pixels: Array) -> Tensor:
    """Convert uint8 `pixels`, shape (N, H, W, 3), to a tensor in [0, 1] on the device, shape (N, 3, H, W)."""
    images = copy_to_device(torch.from_numpy(pixels)).permute(0, 3, 1, 2)
    return images.contiguous(memory_format=get_memory_format()).float().div_(255)


def to_input_tensor(values: Array) -> Tensor:
    """Convert uint8 pixels, or floating-point activations or features, to a float32 tensor on the device."""
    if values.dtype == np.uint8:
        return to_tensor(values)
    return copy_to_device(torch.from_numpy(values)).float()


class Normalize(nn.Module):
    """Per-channel normalization. The buffer names are keys in users' weights files."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], memory_format: torch.memory_format) -> None:
        super().__init__()
        self.memory_format = memory_format
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Normalize `images`, shape (N, 3, H, W), and convert them to `memory_format`."""
        return ((images - self.mean) / self.std).contiguous(memory_format=self.memory_format)
