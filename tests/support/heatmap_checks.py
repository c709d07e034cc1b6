"""Assertions on heat map overlays."""

import io

import numpy as np
from PIL import Image

from support.factories import DEFECT_LOCATIONS


def coloured(content):
    """Return the mask of the coloured pixels in `content`, an encoded overlay on a greyscale image."""
    pixels = np.asarray(Image.open(io.BytesIO(content)))
    return np.ptp(pixels, axis=2) > 40


def assert_on_the_flaw(mask, defect_name):
    x, y = DEFECT_LOCATIONS[defect_name]
    assert mask.shape == (72, 120)
    assert mask[y, x]
    assert mask.mean() < 1 / 3
