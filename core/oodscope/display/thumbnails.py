"""Downscaling and encoding of images for the dashboard and reports, and decoding of uploaded images."""

import base64
import io
from collections.abc import Sized
from functools import lru_cache

import numpy as np
from PIL import Image

from oodscope.data import ImageSet
from oodscope.data.decoding.bit_depth import PixelRange
from oodscope.data.decoding.images import decode_image, open_image
from oodscope.data.decoding.rasters import Bands
from oodscope.runtime.errors import DataError, OodscopeError
from oodscope.runtime.lazy_array import Array

MAX_UPLOAD_MB = 50
_UPLOAD_DECODE_SIDE = 512  # pixels; the decoder may reduce a larger image towards this size
_MAX_UPLOAD_SIDE = 1024
_MAX_LOSSLESS_SIDE = 64
_JPEG_QUALITY = 88
_ASPECT_RATIO_SAMPLE_SIZE = 7  # images
_ASPECT_RATIO_DECODE_SIDE = 32


def downscale_image(image: Image.Image, max_side: int) -> Image.Image:
    """Return `image` reduced to at most `max_side` pixels per side.

    Pillow's `thumbnail` is not used, because it can reduce a very elongated image to zero pixels.
    """
    scale = min(1, max_side / max(image.size))
    width = max(1, round(image.width * scale))
    height = max(1, round(image.height * scale))
    return image.resize((width, height), reducing_gap=2)


def encode_image(image: Image.Image, max_side: int) -> tuple[bytes, str]:
    """Return the bytes and media type of `image` at up to `max_side` pixels per side: PNG if tiny, otherwise JPEG."""
    thumbnail = downscale_image(image, max_side)
    image_format = "png" if max(thumbnail.size) <= _MAX_LOSSLESS_SIDE else "jpeg"
    buffer = io.BytesIO()
    thumbnail.save(buffer, image_format, quality=_JPEG_QUALITY)
    return buffer.getvalue(), f"image/{image_format}"


def encode_thumbnail(image_set: ImageSet, index: int, max_side: int = 160) -> tuple[bytes, str] | None:
    """Return the bytes and media type of image `index`, or None if `image_set` has no pixels or the file is missing."""
    try:
        return encode_image(image_set.load_image(index, max_side), max_side)
    except OodscopeError:
        return None


@lru_cache(8)
def estimate_aspect_ratio(image_set: ImageSet) -> float:
    """Return the median width / height of a few decoded images of `image_set`, or 1 if they cannot be loaded."""
    try:
        indices = select_evenly_spaced_indices(image_set, _ASPECT_RATIO_SAMPLE_SIZE)
        sizes = [image_set.load_image(index, _ASPECT_RATIO_DECODE_SIDE).size for index in indices]
    except OodscopeError:
        return 1
    return float(np.median([width / height for width, height in sizes]))


def select_evenly_spaced_indices(images: Sized, count: int) -> Array:
    """Return up to `count` evenly spaced indices into `images`, which is a set or a pool."""
    image_count = len(images)
    return np.linspace(0, image_count - 1, min(count, image_count)).astype(int)


def to_data_url(encoded_image: tuple[bytes, str] | None) -> str | None:
    """Return a base64 data URL for the bytes and media type in `encoded_image`, or None if it is None."""
    if encoded_image is None:
        return None
    content, media_type = encoded_image
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def read_upload(
    content: bytes, pixel_range: PixelRange | None = None, bands: Bands = (), bit_depth: int = 0
) -> Image.Image:
    """Decode and downscale the uploaded file `content`, using a set's `pixel_range`, `bands` and `bit_depth`."""
    try:
        opened_image = open_image(io.BytesIO(content))
        image = decode_image(opened_image, _UPLOAD_DECODE_SIDE, pixel_range, bands, bit_depth)
    except OodscopeError as error:
        raise DataError(f"That file cannot be used: it is {error}.") from error
    return downscale_image(image, _MAX_UPLOAD_SIDE)
