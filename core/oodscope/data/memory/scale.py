"""Conversion of a model's input tensors, which may be normalised, to 8-bit images for display and pixel statistics."""

from dataclasses import dataclass

import numpy as np

from oodscope.runtime.lazy_array import Array

IMAGE_CHANNEL_COUNTS = (1, 3, 4)
# Resampling leaves values slightly outside the range of the pixels, by at most this fraction of that range.
_MAX_OVERSHOOT = 0.25
# Non-negative values whose maximum is between this and 255 are taken to run from 0 to 255.
_MIN_BYTE_RANGE_MAXIMUM = 32
# The fraction of images whose extreme values are ignored when a scale is inferred.
_OUTLIER_FRACTION = 0.01

type ChannelValues = tuple[float, ...]


def select_display_channels(tensor: Array) -> Array:
    """Return the channels of `tensor` that are displayed, shape (1 or 3, H, W): the first three, or else the first."""
    if tensor.ndim == 2:
        return tensor[None]
    has_channels_last = tensor.shape[0] not in IMAGE_CHANNEL_COUNTS and tensor.shape[2] in IMAGE_CHANNEL_COUNTS
    channels = np.moveaxis(tensor, 2, 0) if has_channels_last else tensor
    return channels[:3] if len(channels) >= 3 else channels[:1]


def compute_channel_extents(tensor: Array) -> Array:
    """Return the minimum and the maximum of each displayed channel, shape (2, 3). One channel is repeated."""
    channels = select_display_channels(tensor)
    extents = np.empty((2, 3), np.float32)
    extents[0] = channels.min(axis=(1, 2))
    extents[1] = channels.max(axis=(1, 2))
    return extents


@dataclass(frozen=True)
class TensorScale:
    """The tensor values of black and of white in the red, green and blue channels."""

    black: ChannelValues
    white: ChannelValues

    def to_image(self, tensor: Array) -> Array:
        """Return `tensor` as uint8 pixels, shape (H, W, 1 or 3)."""
        channels = select_display_channels(tensor)
        black, white = np.array([self.black, self.white], np.float32)[:, : len(channels), None, None]
        levels = np.rint((channels - black) * (255 / (white - black))).clip(0, 255)
        return np.moveaxis(levels, 0, 2).astype(np.uint8, order="C")


UNIT_SCALE = TensorScale((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
_BYTE_SCALE = TensorScale((0.0, 0.0, 0.0), (255.0, 255.0, 255.0))


def infer_scale(extents: Array) -> TensorScale:
    """Return the scale of tensors whose `compute_channel_extents` are `extents`, shape (N, 2, 3)."""
    minima = np.quantile(extents[:, 0], _OUTLIER_FRACTION, axis=0, method="lower")
    maxima = np.quantile(extents[:, 1], 1 - _OUTLIER_FRACTION, axis=0, method="higher")
    if minima.min() >= -_MAX_OVERSHOOT and maxima.max() <= 1 + _MAX_OVERSHOOT:
        return UNIT_SCALE
    if minima.min() >= 0 and _MIN_BYTE_RANGE_MAXIMUM < maxima.max() <= 255:
        return _BYTE_SCALE
    white = np.where(maxima > minima, maxima, minima + np.abs(minima) + 1)
    return TensorScale(tuple(minima.tolist()), tuple(white.tolist()))
