"""Conversion to sRGB of images with an embedded ICC profile. An sRGB or invalid profile changes no pixel."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from oodscope.runtime.lazy_array import Array

PROFILE_KEY = "icc_profile"
_MODE_BY_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_PROBE_LEVELS = (0, 15, 40, 80, 128, 190, 255)
# A profile counts as sRGB if it moves no probe colour by more than this many 8-bit levels.
_SRGB_TOLERANCE_LEVELS = 3
# The tolerance for a profile whose name contains "sRGB". It allows for another black point or gamut mapping, but not
# for a linear transfer curve.
_NAMED_SRGB_TOLERANCE_LEVELS = 48


def get_transform(profile: object) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, or None if `profile` is absent, invalid or equivalent to sRGB."""
    return _build_transform(profile) if isinstance(profile, bytes) else None


@lru_cache(32)
def _build_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _MODE_BY_COLOR_SPACE[source.profile.xcolor_space]
        # Without Little CMS's pixel cache, threads can share the transform.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
        is_named_srgb = "srgb" in (source.profile.profile_description or "").lower()
    except OSError, KeyError, ValueError, ImageCms.PyCMSError:
        return None
    tolerance = _NAMED_SRGB_TOLERANCE_LEVELS if is_named_srgb else _SRGB_TOLERANCE_LEVELS
    return transform if _measure_color_shift(transform) > tolerance else None


def _measure_color_shift(transform: ImageCms.ImageCmsTransform) -> int:
    """Return the largest change, in 8-bit levels, that `transform` makes to a grid of colours."""
    colors = np.array([list(product(_PROBE_LEVELS, repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(transform.input_mode)
    shift = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return int(np.abs(shift).max())


def convert_image_to_srgb(image: Image.Image) -> Image.Image:
    """Return an 8-bit `image` in sRGB, with its alpha channel."""
    transform = get_transform(image.info.get(PROFILE_KEY))
    if transform is None or transform.input_mode != _get_color_mode(image):
        return image
    source = image.convert("RGBA") if image.has_transparency_data else image
    converted = transform.apply(source.convert(transform.input_mode))
    del converted.info[PROFILE_KEY]
    if image.has_transparency_data:
        converted.putalpha(source.getchannel("A"))
    return converted


def _get_color_mode(image: Image.Image) -> str:
    if image.mode in ("1", "L", "LA"):
        return "L"
    return "CMYK" if image.mode == "CMYK" else "RGB"


def convert_samples_to_srgb(samples: Array, profile: bytes | None) -> Array:
    """Return H × W × C `samples` in sRGB, at their own bit depth, if they are 8-bit or 16-bit RGB or RGBA."""
    transform = get_transform(profile)
    is_rgb = samples.shape[2] >= 3 and samples.dtype in (np.uint8, np.uint16)
    if profile is None or transform is None or transform.input_mode != "RGB" or not is_rgb:
        return samples

    from imagecodecs import cms_profile, cms_transform

    colors = np.ascontiguousarray(samples[..., :3])
    converted = cms_transform(colors, profile, cms_profile("srgb"), colorspace="rgb", outcolorspace="rgb")
    return np.dstack([converted, samples[..., 3:]])
