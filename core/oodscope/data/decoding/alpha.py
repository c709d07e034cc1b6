"""Alpha channels: distinguishing them from spectral bands, and compositing on a background that hides no content."""

import numpy as np
from PIL import Image

from oodscope.runtime.lazy_array import Array

WHITE, GRAY, BLACK = 255, 128, 0
# The key in a composited image's `info` that holds its background level, if that is not white.
BACKGROUND_KEY = "background_level"
_ANALYSIS_SIDE_PIXELS = 128
# An alpha edge is hidden if compositing leaves less than this fraction of its contrast.
_MIN_CONTRAST_FRACTION = 1 / 16
# Below this ratio of hidden to visible edges the background stays white, as for an icon with a white outline.
_MAX_HIDDEN_EDGE_RATIO = 2


def get_opaque_value(alpha: Array) -> int:
    """Return the value that means full opacity: 1, 255 or 65535."""
    maximum = alpha.max()
    return 65535 if maximum > 255 else 255 if maximum > 1 else 1


def drop_spectral_band(samples: Array) -> Array:
    """Return H × W × C `samples` without the fourth band if that is a measurement, such as infrared, and not alpha.

    The band counts as alpha if the pixels where it is not zero are mostly opaque, or all have one colour.
    """
    if samples.shape[2] != 4:
        return samples
    visible = samples[samples[..., 3] > 0]
    if not len(visible):
        return samples[..., :3]
    colors, band = visible[:, :3], visible[:, 3]
    is_mostly_opaque = np.mean(band == get_opaque_value(band)) >= 0.5
    is_single_color = (colors == colors[0]).all()
    return samples if is_mostly_opaque or is_single_color else samples[..., :3]


def composite_image(image: Image.Image) -> Image.Image:
    """Return `image` as RGB on white, or on a darker background if white would hide most of its edges."""
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image.convert("RGB")
    alpha_edges = _compute_edges(alpha)
    on_white = _composite_on(image, WHITE)
    visible_edges = _compute_edges(on_white)
    if _sum_hidden_edges(alpha_edges, visible_edges) <= _MAX_HIDDEN_EDGE_RATIO * visible_edges.sum():
        return on_white
    on_black = _composite_on(image, BLACK)
    has_black_strokes = _sum_hidden_edges(alpha_edges, _compute_edges(on_black)) > alpha_edges.sum() / 10
    composited = _composite_on(image, GRAY) if has_black_strokes else on_black
    composited.info[BACKGROUND_KEY] = GRAY if has_black_strokes else BLACK
    return composited


def _composite_on(image: Image.Image, level: int) -> Image.Image:
    background = Image.new("RGBA", image.size, (level, level, level, 255))
    return Image.alpha_composite(background, image).convert("RGB")


def _compute_edges(image: Image.Image) -> Array:
    """Return the absolute luma differences between adjacent pixels of a downsampled `image`, as a flat array."""
    factor = max(1, max(image.size) // _ANALYSIS_SIDE_PIXELS)
    luma = np.asarray(image.reduce(factor).convert("L"), np.int16)
    differences = [np.diff(luma, axis=axis).ravel() for axis in (0, 1)]
    return np.abs(np.concatenate(differences))


def _sum_hidden_edges(alpha_edges: Array, visible_edges: Array) -> int:
    is_hidden = visible_edges < _MIN_CONTRAST_FRACTION * alpha_edges
    return int(alpha_edges[is_hidden].sum())
