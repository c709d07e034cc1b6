"""Images with an alpha channel."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from oodscope.data.decoding.images import decode_image, open_image


def draw_mask(side=64):
    mask = Image.new("L", (side, side))
    points = np.random.default_rng(0).integers(0, side, 12).tolist()
    ImageDraw.Draw(mask).line(points, fill=255, width=2)
    return np.asarray(mask)


def decode_png(image):
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return np.asarray(decode_image(open_image(buffer)))


@pytest.mark.parametrize("side", [28, 1500])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_white_drawing_is_composited_on_black(mode, side):
    mask = draw_mask(side)
    image = Image.new("RGBA", (side, side), "white")
    image.putalpha(Image.fromarray(mask))
    assert np.array_equal(decode_png(image.convert(mode)), np.dstack([mask] * 3))


def test_white_drawing_with_black_strokes_is_composited_on_gray():
    alpha = draw_mask().copy()
    alpha[:10] = 0
    alpha[2:4] = 255
    luma = np.full_like(alpha, 255)
    luma[:10] = 0
    decoded = decode_png(Image.fromarray(np.dstack([luma, alpha])))
    assert np.array_equal(decoded[..., 0], np.where(alpha, luma, 128))


@pytest.mark.parametrize("colour", [(0, 0, 0), (200, 30, 30), (200, 200, 200)])
def test_drawing_that_is_visible_on_white_stays_on_white(colour):
    mask = draw_mask()
    image = Image.new("RGBA", (64, 64), colour)
    image.putalpha(Image.fromarray(mask))
    assert np.array_equal(decode_png(image), np.where(mask[..., None], colour, 255))


def test_white_page_with_a_transparent_margin_stays_on_white():
    page = 255 - draw_mask()
    page[20:50:4] = 0
    alpha = np.pad(np.full_like(page, 255), 4)
    image = Image.fromarray(np.dstack([np.pad(page, 4), alpha]))
    assert np.array_equal(decode_png(image)[..., 0], np.pad(page, 4, constant_values=255))
