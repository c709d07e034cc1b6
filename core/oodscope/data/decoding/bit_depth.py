"""Conversion of high-bit-depth pixels to 8 bits.

An extent is the interval of values that images contain. A pixel range is the interval that is mapped to 0 to 255.
"""

import math

import numpy as np

from oodscope.data.decoding.alpha import get_opaque_value
from oodscope.runtime.lazy_array import Array

PixelRange = tuple[float, float]
_STANDARD_WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
# An extent fits a standard range if it exceeds that range by at most this fraction of the white level.
_RANGE_TOLERANCE_FRACTION = 0.05
_MIN_RANGE_COVERAGE_FRACTION = 1 / 8
_FLOAT_WHITE_LEVELS = (1, 255)
# How far bicubic or Lanczos resampling can overshoot an edge, as a fraction of that edge's contrast.
_MAX_OVERSHOOT_FRACTION = 0.5
# Overshoot is confined to edges, so the median leaves the range by at most this fraction of the white level.
_MAX_MEDIAN_OVERSHOOT_FRACTION = 0.01
_MEDIAN_SAMPLE_SIZE = 1_000_000
# NaN, and floats of at least this magnitude, mark missing data.
_MIN_NODATA_MAGNITUDE = 1e30
_MIN_IMAGES_FOR_TRIMMING = 10
# The extent of an image in which every value is missing.
_EMPTY_EXTENT = (math.inf, -math.inf)


def _get_color_channels(samples: Array) -> Array:
    """Return H × W × C `samples` without the alpha channel, which is the last if C is 2 or 4."""
    return samples[..., : 3 if samples.shape[2] > 2 else 1]


def compute_extent(samples: Array) -> PixelRange:
    """Return the 0.1% and 99.9% quantiles of H × W × C `samples`, which exclude dead and hot pixels.

    Integers that fit in 8 bits have the extent 0 to 255. Floats that resampling pushed beyond 1 or 255 have the
    extent that they had before it.
    """
    values = _get_color_channels(samples).ravel()
    is_float = values.dtype.kind == "f"
    if is_float:
        values = values[np.abs(values) < _MIN_NODATA_MAGNITUDE]
    if not len(values):
        return _EMPTY_EXTENT
    trim_count = len(values) // 1000
    ranks = [trim_count, -1 - trim_count]
    low, high = np.partition(values, ranks)[ranks].tolist()
    if is_float:
        return _remove_overshoot(values, low, high)
    return (0, 255) if low >= 0 and high <= 255 else (low, high)


def find_float_white_level(high: float) -> int | None:
    """Return 1 or 255 if floats up to `high` fit that white level, allowing for resampling overshoot, or else None."""
    return next((level for level in _FLOAT_WHITE_LEVELS if high <= (1 + _MAX_OVERSHOOT_FRACTION) * level), None)


def has_only_undershoot(values: Array) -> bool:
    """Return whether the negative `values` are small and rare enough to come from resampling, not normalisation."""
    maximum = values.max()
    if not values.min() >= -_MAX_OVERSHOOT_FRACTION * maximum:  # also if there is a NaN
        return False
    sample = values.flat[:: max(1, values.size // _MEDIAN_SAMPLE_SIZE)]
    return bool(np.median(sample) >= -_MAX_MEDIAN_OVERSHOOT_FRACTION * maximum)


def _remove_overshoot(values: Array, low: float, high: float) -> PixelRange:
    """Return the extent (`low`, `high`) of the float `values`, clipped to 0 and the white level if it overshoots."""
    white_level = find_float_white_level(high)
    if white_level is None or high <= white_level:
        return low, high
    is_small = high - white_level <= _MAX_OVERSHOOT_FRACTION * (white_level - low)
    is_local = np.median(values) <= (1 + _MAX_MEDIAN_OVERSHOOT_FRACTION) * white_level
    # Integer samples become floats when missing data is masked with NaN.
    is_interpolated = (values % 1).any()
    if is_small and is_local and is_interpolated and has_only_undershoot(values):
        return max(low, 0), white_level
    return low, high


def _merge_extents(extents: Array) -> PixelRange:
    """Return the interval that covers `extents` (N × 2), ignoring the most extreme 1% of images at each end."""
    extents = extents[extents[:, 0] <= extents[:, 1]]
    if not len(extents):
        return 0, 0
    trim_count = math.ceil(len(extents) / 100) if len(extents) >= _MIN_IMAGES_FOR_TRIMMING else 0
    lows, highs = np.sort(extents, axis=0).T.tolist()
    return lows[trim_count], highs[-1 - trim_count]


def find_standard_white_level(high: float) -> int | None:
    """Return the smallest standard white level (1, 255, 1023, ..., 65535) that covers `high`, or None."""
    return next((level for level in _STANDARD_WHITE_LEVELS if high <= (1 + _RANGE_TOLERANCE_FRACTION) * level), None)


def infer_pixel_range(low: float, high: float) -> PixelRange:
    """Return the pixel range for the extent from `low` to `high`.

    A standard range is preferred if the extent covers enough of it, so that adding a few images does not change it.
    """
    if (low, high) == _EMPTY_EXTENT:
        return 0, 1
    white_level = find_standard_white_level(high)
    if white_level is not None:
        is_non_negative = low >= -_RANGE_TOLERANCE_FRACTION * white_level
        covers_range = high - low >= _MIN_RANGE_COVERAGE_FRACTION * white_level
        if is_non_negative and (covers_range or high == low):
            return 0, white_level
    return (low, high) if high > low else (low - 1, high + 1)


def find_bit_depth(bit_depths: Array, extents: Array) -> int:
    """Return the most frequent of N images' `bit_depths`, or 0 if their `extents` (N × 2) contradict it."""
    counts = np.bincount(bit_depths[bit_depths > 0], minlength=1)
    bit_depth = int(counts.argmax())
    is_container_size = bit_depth == 16 and _merge_extents(extents[bit_depths == 16])[1] < 2**14
    return 0 if is_container_size else bit_depth


def compute_bit_depth_scale(bit_depth: int, target_bit_depth: int, high: float) -> float:
    """Return the factor that converts an image whose extent ends at `high` from `bit_depth` to `target_bit_depth`."""
    # Many writers declare 16 bits, the size of the container, for values that have fewer.
    is_container_size = bit_depth == 16 and high < 2**target_bit_depth
    if not bit_depth or not target_bit_depth or is_container_size:
        return 1
    return (2**target_bit_depth - 1) / (2**bit_depth - 1)


def compute_set_extent(extents: Array, bit_depths: Array) -> PixelRange:
    """Return the overall extent of N images (N × 2), after converting them to the most frequent of `bit_depths`."""
    target_bit_depth = find_bit_depth(bit_depths, extents)
    pairs = zip(bit_depths.tolist(), extents[:, 1].tolist(), strict=True)
    scales = np.array([compute_bit_depth_scale(bit_depth, target_bit_depth, high) for bit_depth, high in pairs])
    return _merge_extents(extents * scales[:, None])


def to_uint8(samples: Array, pixel_range: PixelRange) -> Array:
    """Map `pixel_range` linearly to 0 to 255 in H × W × C `samples`, clipping other values. NaN becomes 0."""
    low, high = pixel_range
    fractions = (samples.astype(np.float64) - low) / (high - low)
    if samples.shape[2] in (2, 4):
        alpha = samples[..., -1]
        fractions[..., -1] = alpha / get_opaque_value(alpha)
    clipped_fractions = np.nan_to_num(fractions).clip(0, 1)
    return np.rint(255 * clipped_fractions).astype(np.uint8)
