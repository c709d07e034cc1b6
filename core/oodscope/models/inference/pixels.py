"""The resized pixels of a set's images, which are a network's input. This module does not import torch."""

from contextlib import suppress
from functools import partial

import numpy as np

from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet
from oodscope.data.decoding.bit_depth import PixelRange
from oodscope.data.decoding.errors import UnreadableImageError
from oodscope.data.decoding.images import decode_image
from oodscope.data.decoding.rasters import Bands
from oodscope.data.decoding.resize import Resize
from oodscope.data.input_buffer import create_input_buffer, get_input_buffer
from oodscope.data.parallel_decoding import ImageOpener, decode_blocks, should_use_workers
from oodscope.models.spec import ModelSpec
from oodscope.runtime.hardware import may_use_cuda
from oodscope.runtime.lazy_array import Array


def buffer_inputs_during_scan(spec: ModelSpec, store: CacheStore) -> None:
    """Make the scan also produce the inputs of the model `spec`, if decoding would otherwise keep a GPU waiting."""
    # Other backbones take a part of their preprocessing from the network, which is not loaded yet.
    if spec.image_size and spec.backbone.startswith(("timm:", "torchvision:")) and may_use_cuda():
        create_input_buffer(store, Resize(spec.image_size, spec.crop, spec.interpolation))


def read_pixels(images: ImageSet, resize: Resize, in_parallel: bool, indices: Array) -> Array:
    """Return `images` at `indices` after `resize`, shape (n_images, height, width, 3).

    Images come from the scan's buffer if they are in it. The others are decoded, on every core if `in_parallel`.
    """
    buffer = get_input_buffer(images.store)
    if buffer is None or buffer.resize != resize:
        return np.stack(_decode_pixels(images, resize, in_parallel, indices))
    buffered_pixels = buffer.pop(images.digests[indices])
    is_missing = [pixels is None for pixels in buffered_pixels]
    decoded_pixels = iter(_decode_pixels(images, resize, in_parallel, np.compress(is_missing, indices)))
    return np.stack([next(decoded_pixels) if pixels is None else pixels for pixels in buffered_pixels])


def _decode_pixels(images: ImageSet, resize: Resize, in_parallel: bool, indices: Array) -> list[Array]:
    if in_parallel and len(indices) > 1:
        decode = partial(_decode_block, resize, images.pixel_range, images.bands, images.bit_depth)
        # A subclass of `Resize` may need torch, which would take seconds and gigabytes to import in every worker.
        use_workers = type(resize) is Resize and should_use_workers(len(images))
        with suppress(UnreadableImageError):  # `load_image` raises it again, with the image's name.
            blocks = decode_blocks(decode, images.source, images.source_rows[indices], use_workers)
            return [pixels for block in blocks for pixels in block]
    return [resize(images.load_image(index, resize.short_side)) for index in indices]


def _decode_block(
    resize: Resize, pixel_range: PixelRange | None, bands: Bands, bit_depth: int, openers: list[ImageOpener]
) -> list[Array]:
    return [resize(decode_image(opener(), resize.short_side, pixel_range, bands, bit_depth)) for opener in openers]
