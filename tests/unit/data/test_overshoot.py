"""The pixel range of float images whose values bicubic resampling pushed outside 0 to 1 or 0 to 255."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose
from PIL import Image

from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet, SetSpec, open_source


def make_resampled_images(white_level):
    blocks = np.random.default_rng(0).choice([0, white_level], (12, 6, 6)).astype(np.float32)
    return np.stack([Image.fromarray(image).resize((24, 24), Image.Resampling.BICUBIC) for image in blocks])


def open_image_set(directory, images, file_format):
    if file_format == "npz":
        np.savez(directory / "images.npz", images=images)
    else:
        for index, image in enumerate(images):
            tifffile.imwrite(directory / f"{index:02}.tif", image)
    spec = SetSpec(path=f"*.{file_format}")
    return ImageSet("train", "train", open_source(spec, directory, CacheStore(directory / "cache")), spec)


@pytest.mark.parametrize("file_format", ["npz", "tif"])
@pytest.mark.parametrize("white_level", [1, 255])
def test_resampled_floats_decode_as_the_clipped_image(tmp_path, white_level, file_format):
    images = make_resampled_images(white_level)
    assert images.max() > 1.06 * white_level
    assert images.min() < -0.06 * white_level

    image_set = open_image_set(tmp_path, images, file_format)

    assert image_set.pixel_range == (0, white_level)
    expected = 255 * (images[0] / white_level).clip(0, 1)
    assert_allclose(np.asarray(image_set.load_image(0))[..., 0], expected, atol=0.51)


@pytest.mark.parametrize(("low", "high"), [(190, 310), (280, 300), (-1000, 350)])
def test_measurements_above_255_are_not_clipped(tmp_path, low, high):
    images = np.random.default_rng(0).uniform(low, high, (12, 24, 24)).astype(np.float32)
    assert open_image_set(tmp_path, images, "tif").pixel_range[1] > 0.99 * high


def test_integer_values_stored_as_floats_are_not_clipped(tmp_path):
    images = np.random.default_rng(0).integers(0, 350, (12, 24, 24)).astype(np.float32)
    assert open_image_set(tmp_path, images, "tif").pixel_range == (0, 1023)
