"""Overlay of an anomaly heat map on its image."""

import numpy as np
from PIL import Image

from oodscope.display.thumbnails import downscale_image, encode_image
from oodscope.runtime.lazy_array import Array

# Lightness increases with the value, so the colour map is readable with red-green colour blindness.
_COLORMAP_STOPS = (0, 0.15, 0.5, 1)
_COLORMAP_RGBA = np.array([(200, 0, 120, 0), (200, 0, 120, 110), (255, 90, 0, 150), (255, 230, 0, 165)])


def overlay_heatmap(image: Image.Image, heatmap: Array) -> Image.Image:
    """Resize `heatmap`, a 2-D array in [0, 1], to `image` and blend the two. A value of 0 is fully transparent."""
    heatmap_image = Image.fromarray(heatmap.astype(np.float32))
    resized_heatmap = np.asarray(heatmap_image.resize(image.size, Image.Resampling.BILINEAR))
    channels = [np.interp(resized_heatmap, _COLORMAP_STOPS, levels).astype(np.uint8) for levels in _COLORMAP_RGBA.T]
    overlay = Image.fromarray(np.dstack(channels))
    return Image.alpha_composite(image.convert("RGBA"), overlay).convert("RGB")


def encode_with_heatmap(image: Image.Image, heatmap: Array, max_side: int) -> tuple[bytes, str]:
    """Return the bytes and media type of `image` with `heatmap` overlaid, at most `max_side` pixels per side."""
    thumbnail = downscale_image(image, max_side)
    return encode_image(overlay_heatmap(thumbnail, heatmap), max_side)
