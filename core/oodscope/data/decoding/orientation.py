"""Application of the EXIF orientation tag to images and to arrays."""

from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from oodscope.runtime.lazy_array import Array

# Each orientation as (whether to mirror first, the number of counterclockwise quarter turns).
_TRANSFORM_BY_ORIENTATION = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}
_IDENTITY_TRANSFORM = (False, 0)
_ORIENTATION_INFO_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, or 1 (upright) if the tag is absent or corrupt."""
    with suppress(Exception):  # Pillow raises many exception types on corrupt EXIF, which image viewers ignore.
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def orient_image(image: Image.Image) -> Image.Image:
    """Return an upright copy of `image`, without the metadata that would rotate it a second time."""
    # Pillow's `exif_transpose` is avoided because it rewrites the other tags, and fails if one is corrupt.
    is_mirrored, quarter_turns = _TRANSFORM_BY_ORIENTATION.get(read_orientation(image), _IDENTITY_TRANSFORM)
    if is_mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    upright_image = image.rotate(90 * quarter_turns, expand=True)
    for key in _ORIENTATION_INFO_KEYS:
        upright_image.info.pop(key, None)
    return upright_image


def orient_samples(samples: Array, orientation: int) -> Array:
    """Return an upright view of H × W × C `samples` that are stored in the EXIF `orientation`."""
    is_mirrored, quarter_turns = _TRANSFORM_BY_ORIENTATION.get(orientation, _IDENTITY_TRANSFORM)
    return np.rot90(samples[:, ::-1] if is_mirrored else samples, quarter_turns)
