"""Reduced-resolution JPEG decoding, and repair of the end marker that some cameras and uploads omit."""

import io

from PIL import Image

from oodscope.data.decoding.errors import MAX_IMAGE_PIXELS

_END_MARKER = b"\xff\xd9"
# Arbitrary scan data that contains no marker.
_FILLER_BYTES = bytes(range(1, 255, 8))


def set_draft_size(image: Image.Image, size: int | None) -> None:
    """Make `image` decode at the lowest resolution whose sides are at least `2 * size` (None: full resolution).

    An image above `MAX_IMAGE_PIXELS` is reduced by a factor of at least 2, whatever `size` is.
    """
    if image.width * image.height > MAX_IMAGE_PIXELS:
        max_size = min(image.size) // 4
        size = max(1, min(size or max_size, max_size))
    if size:
        image.draft(None, (2 * size, 2 * size))


def repair_end_marker(data: bytes) -> bytes | None:
    """Return the JPEG `data` with its end marker appended, or None if scan data is missing too.

    Scan data is missing if the decoded pixels depend on the bytes that are appended to `data`.
    """
    data = data.removesuffix(b"\xff")
    repaired = data + _END_MARKER
    padded = data + _FILLER_BYTES
    try:
        with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
            # A progressive JPEG needs the end marker to decode. A baseline JPEG omits it, so that missing rows raise.
            if image.info.get("progressive"):
                padded += _END_MARKER
        return repaired if _decode_pixel_bytes(repaired) == _decode_pixel_bytes(padded) else None
    except OSError:
        return None


def _decode_pixel_bytes(data: bytes) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        set_draft_size(image, None)
        return image.tobytes()
