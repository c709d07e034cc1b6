"""The image scan: one model-free pass that records each image's readability, format and pixel statistics."""

import textwrap
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from PIL import Image

from oodscope.cache.keys import IMAGE_SCANS, CacheKey
from oodscope.cache.rows import CachedRows
from oodscope.cache.store import CacheEntry
from oodscope.data.decoding.bit_depth import PixelRange, compute_extent
from oodscope.data.decoding.errors import UnreadableImageError
from oodscope.data.decoding.images import (
    build_decoder_key,
    convert_bit_depth,
    decode_image,
    get_bit_depth,
    get_image_mode,
    is_corrected,
    load_pixels,
    select_bands,
    to_rgb,
)
from oodscope.data.decoding.rasters import Bands
from oodscope.data.decoding.resize import Resize
from oodscope.data.input_buffer import get_input_buffer
from oodscope.data.parallel_decoding import ImageOpener, decode_blocks, should_use_workers
from oodscope.data.source import Source, compute_row_digests
from oodscope.runtime.hardware import import_in_background
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import CPU_COUNT
from oodscope.runtime.progress import ProgressCallback

THUMBNAIL_SIDE_PIXELS = 32
_SIGNATURE_SIDE_PIXELS = THUMBNAIL_SIDE_PIXELS // 2
_BLANK_THUMBNAIL = np.zeros((THUMBNAIL_SIDE_PIXELS, THUMBNAIL_SIDE_PIXELS, 3), np.uint8)
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_HISTOGRAM_BIN_COUNT = 8
# Offsets that keep the logarithms finite for a constant image.
_COLOR_STD_EPSILON = 0.01
_GRADIENT_EPSILON = 0.005
# Adjacent pixels whose luma (0 to 1) differs by less than this are in a flat region.
_MAX_FLAT_LUMA_DIFFERENCE = 0.002
# The columns of the pixel statistics that hold the mean red-green and yellow-blue values.
_MEAN_COLOR_COLUMNS = [2, 4]
_MAX_ERROR_CHARACTERS = 160
_SHARD_ROWS = min(1024 * CPU_COUNT, 32_768)  # the cores are idle between shards


def build_scan_key(bands: Bands) -> CacheKey:
    """Return the cache key of scans that read `bands` from TIFFs."""
    return CacheKey(IMAGE_SCANS, bands, build_decoder_key())


def make_thumbnail(image: Image.Image) -> Array:
    """Resize an RGB `image` to a 32 × 32 × 3 uint8 array, ignoring its aspect ratio."""
    return np.asarray(image.resize((THUMBNAIL_SIDE_PIXELS, THUMBNAIL_SIDE_PIXELS), Image.Resampling.BICUBIC))


def compute_pixel_statistics(thumbnails: Array) -> Array:
    """Return N × 22 brightness, colour and texture statistics of `thumbnails` (N × 32 × 32 × 3)."""
    rgb = thumbnails.astype(np.float32) / 255
    luma = rgb @ _LUMA_WEIGHTS
    red, green, blue = np.moveaxis(rgb, 3, 0)
    spatial_axes = (1, 2)

    mean_luma = luma.mean(axis=spatial_axes)
    columns = [mean_luma, luma.std(axis=spatial_axes)]
    for opponent_color in (red - green, (red + green) / 2 - blue):
        columns.append(opponent_color.mean(axis=spatial_axes))
        columns.append(np.log(opponent_color.std(axis=spatial_axes) + _COLOR_STD_EPSILON))

    bin_indices = np.minimum(luma * _HISTOGRAM_BIN_COUNT, _HISTOGRAM_BIN_COUNT - 1).astype(np.uint8)
    for bin_index in range(_HISTOGRAM_BIN_COUNT):
        bin_fraction = (bin_indices == bin_index).mean(axis=spatial_axes)
        columns.append(np.sqrt(bin_fraction))  # The square root makes the noise about equal in every bin.

    for step in (1, 2, 4):
        vertical_gradient = luma[:, step:] - luma[:, :-step]
        horizontal_gradient = luma[:, :, step:] - luma[:, :, :-step]
        for gradient in (vertical_gradient, horizontal_gradient):
            mean_magnitude = np.abs(gradient).mean(axis=spatial_axes)
            columns.append(np.log(mean_magnitude + _GRADIENT_EPSILON))

    is_flat = np.abs(np.diff(luma, axis=2)) < _MAX_FLAT_LUMA_DIFFERENCE
    columns.append(np.sqrt(is_flat.mean(axis=spatial_axes)))
    center_luma = luma[:, 8:-8, 8:-8].mean(axis=spatial_axes)
    columns.append(center_luma - mean_luma)
    return np.column_stack(columns).astype(np.float32)


def compute_appearance_vectors(scan: CachedRows) -> Array:
    """Return N × 258 vectors: each image's centred grayscale signature, then its mean colour on the same scale."""
    signatures = scan.read("signature").astype(np.float32)
    centered_signatures = signatures - signatures.mean(axis=1, keepdims=True)
    mean_colors = 255 * _SIGNATURE_SIDE_PIXELS * scan.read("statistics")[:, _MEAN_COLOR_COLUMNS]
    return np.hstack([centered_signatures, mean_colors])


@dataclass
class _ImageRecord:
    error: str = ""
    size: tuple[int, ...] = (0, 0)
    mode: str = ""
    format: str = ""
    bit_depth: int = 0
    is_corrected: bool = False
    extent: PixelRange = (np.nan, np.nan)
    thumbnail: Array = field(default_factory=lambda: _BLANK_THUMBNAIL)
    input_pixels: Array | None = None


def scan_block(
    bands: Bands, pixel_range: PixelRange | None, bit_depth: int, resize: Resize | None, openers: list[ImageOpener]
) -> tuple[CacheEntry, list[Array | None]]:
    """Return the images' records, and the pixels from `resize` of those that are readable and have 8 bits."""
    records = []
    for open_image in openers:
        try:
            records.append(_scan_image(open_image, bands, pixel_range, bit_depth, resize))
        except UnreadableImageError as error:
            records.append(_ImageRecord(error=textwrap.shorten(str(error), _MAX_ERROR_CHARACTERS, placeholder=" ...")))
    return _to_cache_entry(records), [record.input_pixels for record in records]


def _scan_image(
    open_image: ImageOpener, bands: Bands, pixel_range: PixelRange | None, bit_depth: int, resize: Resize | None
) -> _ImageRecord:
    image = select_bands(open_image(), bands)
    record = _ImageRecord(
        size=(image.shape[1], image.shape[0]) if isinstance(image, np.ndarray) else image.size,
        mode=get_image_mode(image),
        format=getattr(image, "format", None) or "array",
        bit_depth=get_bit_depth(image),
    )
    loaded_image = load_pixels(image, THUMBNAIL_SIDE_PIXELS)
    if isinstance(loaded_image, np.ndarray) and pixel_range is None:
        record.extent = compute_extent(loaded_image)
        return record
    converted_image = convert_bit_depth(loaded_image, record.bit_depth, bit_depth)
    rgb_image = to_rgb(converted_image, pixel_range)
    record.is_corrected = converted_image is not loaded_image or is_corrected(image, loaded_image, rgb_image)
    record.thumbnail = make_thumbnail(rgb_image)
    if resize and not isinstance(loaded_image, np.ndarray):
        # A JPEG's decoded pixels depend on the size that is requested, and saved guards depend on both sizes.
        is_full_size = sorted(rgb_image.size) == sorted(record.size)
        can_reuse_pixels = is_full_size and resize.short_side >= THUMBNAIL_SIDE_PIXELS
        with suppress(UnreadableImageError):
            record.input_pixels = resize(
                rgb_image if can_reuse_pixels else decode_image(open_image(), resize.short_side)
            )
    return record


def _to_cache_entry(records: list[_ImageRecord]) -> CacheEntry:
    thumbnails = np.stack([record.thumbnail for record in records])
    luma_blocks = (thumbnails @ _LUMA_WEIGHTS).reshape(-1, _SIGNATURE_SIDE_PIXELS, 2, _SIGNATURE_SIDE_PIXELS, 2)
    signatures = np.rint(luma_blocks.mean(axis=(2, 4))).astype(np.uint8)
    errors = [record.error.encode("ascii", "replace") for record in records]
    return {
        "problem": np.array(errors, f"S{_MAX_ERROR_CHARACTERS}"),
        "size": np.array([record.size for record in records], np.int32),
        "mode": np.array([record.mode for record in records], "S8"),
        "format": np.array([record.format for record in records], "S8"),
        "bit_depth": np.array([record.bit_depth for record in records], np.uint8),
        "is_corrected": np.array([record.is_corrected for record in records], bool),
        "extent": np.array([record.extent for record in records], np.float64),
        "statistics": compute_pixel_statistics(thumbnails),
        "thumbnail_hash": compute_row_digests(thumbnails),
        "signature": signatures.reshape(len(records), -1),
    }


def scan_images(
    source: Source,
    rows: Array,
    digests: Array,
    progress_label: str,
    bands: Bands,
    pixel_range: PixelRange | None = None,
    bit_depth: int = 0,
) -> CachedRows:
    """Scan the images at `rows` of `source`, caching one record under each of `digests`.

    A record has `problem` (the decoding error, or empty), `size`, `mode`, `format`, `bit_depth` and `is_corrected`,
    and from the thumbnail `statistics`, `thumbnail_hash` and `signature` (16 × 16 luma). If `pixel_range` is None,
    a high-bit-depth image gets a blank thumbnail and the `extent` of its values. Every other `extent` is NaN.
    If the source's store has an `InputBuffer`, a large scan also fills it.
    """
    buffer = None if bands else get_input_buffer(source.store)

    def scan_shard(indices: Array, advance: ProgressCallback) -> CacheEntry:
        use_workers = should_use_workers(len(indices))
        resize = buffer.resize if buffer and use_workers and buffer.has_capacity(len(indices)) else None
        scan_openers = partial(scan_block, bands, pixel_range, bit_depth, resize)
        entries = []
        input_pixels: list[Array | None] = []
        # Images that were never scanned were never embedded, so a network is about to be loaded.
        with import_in_background("timm") if resize else nullcontext():
            for entry, block_pixels in decode_blocks(scan_openers, source, rows[indices], use_workers):
                entries.append(entry)
                input_pixels += block_pixels
                advance(len(block_pixels))
        if buffer:
            buffer.add(digests[indices], input_pixels)
        return {name: np.concatenate([entry[name] for entry in entries]) for name in entries[0]}

    return source.store.get_or_compute_rows(build_scan_key(bands), digests, scan_shard, progress_label, _SHARD_ROWS)
