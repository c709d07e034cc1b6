"""Tiling of an image for patch features, and reassembly of the tiles' patch grids."""

import numpy as np
from PIL import Image

from oodscope.models.inference.outputs import LayerOutputs
from oodscope.runtime.lazy_array import Array

# The "early" layer is left out because it separates defects from normal texture less well.
PATCH_LAYERS = ("middle", "late")


def split_into_tiles(pixels: Array) -> Array:
    """Split `pixels`, shape (2 height, 2 width, 3), into the downscaled image and then its quadrants by row."""
    height, width, _ = pixels.shape
    downscaled = Image.fromarray(pixels).resize((width // 2, height // 2), Image.Resampling.BICUBIC)
    top_half, bottom_half = np.vsplit(pixels, 2)
    return np.stack([np.asarray(downscaled), *np.hsplit(top_half, 2), *np.hsplit(bottom_half, 2)])


def assemble_patch_grids(layer_outputs: LayerOutputs) -> list[Array]:
    """Return two grids for each of `PATCH_LAYERS`: the downscaled image's, and the four quadrants' joined."""
    grids = []
    for layer_name in PATCH_LAYERS:
        coarse_grid, *quadrant_grids = layer_outputs[layer_name]
        fine_grid = np.vstack([np.hstack(quadrant_grids[:2]), np.hstack(quadrant_grids[2:])])
        grids += [coarse_grid, fine_grid]
    return grids
