"""Vectorized augmentation of a batch of images, with independent random parameters for each image.

The pixels are processed on their device, and the host never waits for it. The parameters come from the CPU's random
number generator, so that a seed gives the same augmentation on every device.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from oodscope.models.spec import Augmentation
from oodscope.runtime.device import copy_to_device

# Maps images, and one parameter for each, to transformed images.
_Transform = Callable[[Tensor, Tensor], Tensor]

_CROP_ATTEMPT_COUNT = 10
_BLUR_SIGMA_RANGE = (0.1, 2)


def augment_batch(images: Tensor, settings: Augmentation) -> Tensor:
    """Return augmented `images`, shape (N, 3, H, W), with values in [0, 1]. The input may be overwritten."""
    if settings.crop < 1 or settings.flip:
        images = _crop_and_flip(images, settings.crop, settings.flip)
    if any(settings.jitter):
        images = _jitter_colors(images.contiguous(), settings.jitter)
    if settings.greyscale:
        is_grayscale = copy_to_device(_sample_uniform(len(images)) < settings.greyscale)
        images = torch.where(is_grayscale, to_grayscale(images), images)
    if settings.blur:
        is_blurred = _sample_uniform(len(images)).flatten() < settings.blur
        sigmas = _sample_uniform(len(images), *_BLUR_SIGMA_RANGE).flatten()
        _transform_selected_images(images, is_blurred, apply_gaussian_blur, sigmas[is_blurred])
    return images


def _sample_uniform(count: int, low: float = 0, high: float = 1) -> Tensor:
    """Return uniform samples on the CPU, shape (count, 1, 1, 1)."""
    return torch.empty(count, 1, 1, 1).uniform_(low, high)


def _transform_selected_images(images: Tensor, is_selected: Tensor, transform: _Transform, parameters: Tensor) -> None:
    """Apply `transform` in place where `is_selected`. That mask is on the CPU, since a device mask needs a sync."""
    if is_selected.any():
        image_indices = copy_to_device(is_selected.nonzero()[:, 0])
        transformed_images = transform(images.index_select(0, image_indices), copy_to_device(parameters))
        images.index_copy_(0, image_indices, transformed_images)


def sample_crop_sizes(count: int, min_area_fraction: float) -> Tensor:
    """Return crop widths and heights as fractions of the side, shape (count, 2), with aspect ratios from 3/4 to 4/3.

    Each is the first of ten samples that fits in the image, or else the entire image.
    """
    areas = torch.empty(count, _CROP_ATTEMPT_COUNT).uniform_(min_area_fraction, 1)
    aspect_ratios = torch.empty(count, _CROP_ATTEMPT_COUNT).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    sizes = torch.stack([areas * aspect_ratios, areas / aspect_ratios], dim=2).sqrt()
    is_valid = (sizes <= 1).all(dim=2)
    first_valid_sizes = sizes[torch.arange(count), is_valid.byte().argmax(dim=1)]
    return torch.where(is_valid.any(dim=1, keepdim=True), first_valid_sizes, 1)


def _crop_and_flip(images: Tensor, min_area_fraction: float, flip_probability: float) -> Tensor:
    count, _, height, width = images.shape
    crop_sizes = sample_crop_sizes(count, min_area_fraction)
    centers = (1 - crop_sizes) * (2 * torch.rand(count, 2) - 1)
    crop_sizes[:, 0] *= torch.where(torch.rand(count) < flip_probability, -1, 1)
    # A crop is separable, so it is one small matrix of bilinear weights for each axis.
    horizontal_weights = _build_crop_weights(centers[:, :1], crop_sizes[:, :1], width, images.device)
    vertical_weights = _build_crop_weights(centers[:, 1:], crop_sizes[:, 1:], height, images.device)
    return _apply_separable_filter(images, vertical_weights, horizontal_weights)


def _build_crop_weights(centers: Tensor, crop_sizes: Tensor, size: int, device: torch.device) -> Tensor:
    """Return the bilinear weights, shape (N, size, size), of crops along one axis of `size` pixels."""
    pixel_indices = torch.arange(size)
    normalized_coordinates = centers + crop_sizes * ((2 * pixel_indices + 1) / size - 1)
    coordinates = (((normalized_coordinates + 1) * size - 1) / 2).clamp(0, size - 1)
    distances = (copy_to_device(coordinates)[..., None] - torch.arange(size, device=device)).abs()
    return (1 - distances).clamp(min=0)


def _apply_separable_filter(images: Tensor, vertical_weights: Tensor, horizontal_weights: Tensor) -> Tensor:
    return vertical_weights[:, None] @ images @ horizontal_weights.transpose(1, 2)[:, None]


def apply_gaussian_blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blur each image with its value in `sigmas`, using a kernel a tenth of the shorter side and reflection padding."""
    height, width = images.shape[-2:]
    radius = max(1, min(height, width) // 20)
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-((offsets / sigmas[:, None]) ** 2) / 2).softmax(dim=1)
    vertical_weights = _build_blur_weights(kernels, offsets, height)
    horizontal_weights = _build_blur_weights(kernels, offsets, width)
    return _apply_separable_filter(images, vertical_weights, horizontal_weights)


def _build_blur_weights(kernels: Tensor, offsets: Tensor, size: int) -> Tensor:
    """Return the weights, shape (N, size, size), that apply `kernels` along one axis of `size` pixels."""
    # Reflect the source indices at the first edge, and then at the last.
    source_indices = (torch.arange(size, device=offsets.device)[:, None] + offsets).abs()
    source_indices = size - 1 - (size - 1 - source_indices).abs()
    taps = functional.one_hot(source_indices, size).float()
    return torch.einsum("nk,oki->noi", kernels, taps)


def to_grayscale(images: Tensor) -> Tensor:
    """Return the ITU-R BT.601 luma of `images`, shape (N, 1, H, W)."""
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def adjust_brightness(images: Tensor, change: Tensor) -> Tensor:
    """Scale the brightness of `images` by 1 + `change`."""
    return images * (1 + change)


def adjust_contrast(images: Tensor, change: Tensor) -> Tensor:
    """Scale the contrast of `images` by 1 + `change`."""
    return images * (1 + change) - change * to_grayscale(images).mean(dim=(2, 3), keepdim=True)


def adjust_saturation(images: Tensor, change: Tensor) -> Tensor:
    """Scale the saturation of `images` by 1 + `change`."""
    return images * (1 + change) - change * to_grayscale(images)


def adjust_hue(images: Tensor, change: Tensor) -> Tensor:
    """Rotate the HSV hue of `images` by the fraction `change` of a turn, keeping each pixel's maximum and minimum."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    green_or_blue_hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue_in_sixths = torch.where(value == red, green - blue, green_or_blue_hue) / chroma.clamp(min=1e-12)
    channel_offsets = torch.arange(5.0, 0, -2, device=images.device).view(3, 1, 1)  # 5, 3 and 1
    phase = channel_offsets + (hue_in_sixths + 6 * change)
    phase -= 6 * (phase / 6).floor()
    return value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)


def _adjust_and_clamp(adjust: _Transform, images: Tensor, change: Tensor) -> Tensor:
    return adjust(images, change).clamp_(0, 1)


def _jitter_colors(images: Tensor, strengths: tuple[float, float, float, float]) -> Tensor:
    """Adjust brightness, contrast, saturation and hue in place, in a different random order for each image."""
    adjustments = (adjust_brightness, adjust_contrast, adjust_saturation, adjust_hue)
    orders = torch.rand(len(images), len(adjustments)).argsort(dim=1)
    for scheduled_adjustments in orders.T:
        for adjustment_index, (adjust, strength) in enumerate(zip(adjustments, strengths, strict=True)):
            if strength:
                is_scheduled = scheduled_adjustments == adjustment_index
                changes = _sample_uniform(int(is_scheduled.sum()), -strength, strength)
                _transform_selected_images(images, is_scheduled, partial(_adjust_and_clamp, adjust), changes)
    return images
