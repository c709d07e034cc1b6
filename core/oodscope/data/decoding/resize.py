"""Resizing of a decoded image to a network's input size. This module does not import torch."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from oodscope.runtime.lazy_array import Array

# The side of a square, or (height, width), in pixels.
type ImageSize = int | tuple[int, int]


def get_image_shape(size: ImageSize) -> tuple[int, int]:
    """Return `size` as (height, width)."""
    return (size, size) if isinstance(size, int) else size


def to_image_size(height: int, width: int) -> ImageSize:
    """Return the canonical `ImageSize`, which is a single number for a square."""
    return height if height == width else (height, width)


@dataclass(frozen=True)
class Resize:
    """A resize to `size`: of the entire image, or of `crop` × the largest central region with that aspect ratio."""

    size: ImageSize
    crop: float | None
    interpolation: str

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the result."""
        return get_image_shape(self.size)

    @property
    def short_side(self) -> int:
        """The length in pixels that both sides of a decoded image need."""
        return max(self._uncropped_shape)

    @property
    def _uncropped_shape(self) -> tuple[int, int]:
        """The minimum height and width of the image after resizing and before cropping."""
        height, width = self.shape
        return round(height / (self.crop or 1)), round(width / (self.crop or 1))

    def __call__(self, image: Image.Image) -> Array:
        """Return the resized pixels of `image`, shape (height, width, 3)."""
        height, width = self.shape
        resampling = Image.Resampling[self.interpolation.upper()]
        source_box = None if self.crop is None else self._compute_source_box(image)
        return np.asarray(image.resize((width, height), resampling, source_box))

    def _compute_source_box(self, image: Image.Image) -> tuple[float, float, float, float]:
        # Round as torchvision's Resize and CenterCrop do, since users' models were evaluated with those.
        height, width = self.shape
        min_height, min_width = self._uncropped_shape
        scaled_height = max(min_height, min_width * image.height // image.width)
        scaled_width = max(min_width, min_height * image.width // image.height)
        left = round((scaled_width - width) / 2)
        top = round((scaled_height - height) / 2)
        x_scale = image.width / scaled_width
        y_scale = image.height / scaled_height
        right = min((left + width) * x_scale, image.width)
        bottom = min((top + height) * y_scale, image.height)
        return left * x_scale, top * y_scale, right, bottom

    def resize_for_patches(self, image: Image.Image) -> Array:
        """Return `image` at shape (2 height, 2 width, 3). It is not cropped, since a defect may lie at an edge."""
        height, width = self.shape
        return Resize((2 * height, 2 * width), None, self.interpolation)(image)
