"""Float arrays and closed Pillow images given to a guard that an earlier release saved."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from oodscope import OodscopeError, load_guard

RELEASED_DIRECTORY = Path(__file__).parents[2] / "released"


@pytest.fixture(scope="module")
def guard():
    return load_guard(RELEASED_DIRECTORY / "guard-1")


@pytest.mark.parametrize("white_level", [1, 255])
@pytest.mark.parametrize("black_level", [0, 0.3])
def test_bicubic_overshoot_scores_as_the_clipped_image(guard, white_level, black_level):
    blocks = np.random.default_rng(0).choice([black_level, 1.0], (1, 3, 6, 6), p=[0.4, 0.6])
    resized = torch.nn.functional.interpolate(torch.tensor(blocks), size=24, mode="bicubic")[0]
    assert resized.max() > 1.06
    clipped = (resized.clip(0, 1) * 255).round().to(torch.uint8)
    assert_allclose(guard.check(resized * white_level)["score"], guard.check(clipped)["score"], rtol=1e-4)


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-2.1, 2.6), (-0.42, 2.8), (0.2, 2.6)])
def test_normalized_array_is_rejected(guard, low, high):
    values = np.random.default_rng(0).uniform(low, high, (24, 24, 3))
    with pytest.raises(OodscopeError, match="not normalised"):
        guard.check(values)


def test_closed_image_is_rejected(guard):
    path = RELEASED_DIRECTORY / "written/heap/1.png"
    with Image.open(path) as exited_image:
        pass
    closed_image = Image.open(path)
    closed_image.close()
    for image in (exited_image, closed_image):
        with pytest.raises(OodscopeError, match="item 0: a closed Pillow image"):
            guard.check(image)
