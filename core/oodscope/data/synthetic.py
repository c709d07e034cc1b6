"""Altered copies of a set's images, which stand for covariate shift and for small defects."""

import io
from collections.abc import Callable, Mapping
from typing import override

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from oodscope.cache.keys import SOURCES, CacheKey, hash_bytes
from oodscope.cache.rows import DIGEST_DTYPE
from oodscope.data.image_set import ImageSet
from oodscope.data.set_spec import SetSpec
from oodscope.data.source import Source, SourceContents
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property

type Alteration = Callable[[Image.Image, np.random.Generator], Image.Image]

SYNTHETIC_IMAGE_COUNT = 48
# Increase this when a change alters the pixels of any copy.
_VERSION = 1
# Noise and compression are applied at no more than this size, so that resizing for a model does not remove them.
_MAX_ARTIFACT_SIDE_PIXELS = 192
_NOISE_STD = 20  # 8-bit levels
_JPEG_QUALITY = 10
_EXPOSURE_FACTORS = (0.5, 1.6)
# These lengths are fractions of the image's short side.
_BLUR_RADIUS = 0.012
_PATCH_SIDE = 0.18
_SPOT_DIAMETER = 0.07
_SCRATCH_LENGTH = 0.3
_SCRATCH_WIDTH = 0.012


def _get_artifact_size(image: Image.Image) -> tuple[int, int]:
    scale = min(1, _MAX_ARTIFACT_SIDE_PIXELS / min(image.size))
    return round(image.width * scale), round(image.height * scale)


def _apply_blur(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(_BLUR_RADIUS * min(image.size)))


def _add_noise(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    noise = rng.normal(0, _NOISE_STD, _get_artifact_size(image)[::-1]).astype(np.float32)
    resized_noise = np.asarray(Image.fromarray(noise).resize(image.size, Image.Resampling.NEAREST))
    return Image.fromarray((np.asarray(image) + resized_noise[..., None]).clip(0, 255).astype(np.uint8))


def _change_exposure(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(rng.choice(_EXPOSURE_FACTORS))


def _compress_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    file = io.BytesIO()
    image.resize(_get_artifact_size(image)).save(file, "JPEG", quality=_JPEG_QUALITY)
    return Image.open(file).resize(image.size)


def _sample_box(image: Image.Image, relative_side: float, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Return a random square within the central three quarters of `image`, which a centre crop keeps."""
    side = max(1, round(relative_side * min(image.size)))
    left, top = (round(length / 8 + rng.random() * (0.75 * length - side)) for length in image.size)
    return left, top, left + side, top + side


def _get_contrasting_color(image: Image.Image, box: tuple[int, int, int, int]) -> str:
    return "black" if np.asarray(image.crop(box)).mean() > 127 else "white"


def _paste_patch(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    patch = image.crop(_sample_box(image, _PATCH_SIDE, rng)).transpose(Image.Transpose.ROTATE_90)
    marked_image = image.copy()
    marked_image.paste(_change_exposure(patch, rng), _sample_box(image, _PATCH_SIDE, rng))
    return marked_image


def _draw_spot(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    box = _sample_box(image, _SPOT_DIAMETER, rng)
    marked_image = image.copy()
    ImageDraw.Draw(marked_image).ellipse(box, _get_contrasting_color(image, box))
    return marked_image


def _draw_scratch(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    left, top, right, bottom = box = _sample_box(image, _SCRATCH_LENGTH, rng)
    start_y, end_y = rng.uniform(top, bottom, 2)
    width = max(1, round(_SCRATCH_WIDTH * min(image.size)))
    marked_image = image.copy()
    ImageDraw.Draw(marked_image).line((left, start_y, right, end_y), _get_contrasting_color(image, box), width)
    return marked_image


CORRUPTIONS: Mapping[str, Alteration] = {
    "blur": _apply_blur,
    "noise": _add_noise,
    "exposure": _change_exposure,
    "compression": _compress_image,
}
MARKS: Mapping[str, Alteration] = {"patch": _paste_patch, "spot": _draw_spot, "scratch": _draw_scratch}


class AlteredSource(Source):
    """`SYNTHETIC_IMAGE_COUNT` altered copies of images of `original_set`. A copy's label names its alteration."""

    def __init__(self, original_set: ImageSet, alterations: Mapping[str, Alteration]) -> None:
        super().__init__((), original_set.store)
        self._original_set = original_set
        self._alterations = alterations
        self._labels = np.resize(list(alterations), SYNTHETIC_IMAGE_COUNT)

    @locked_cached_property
    def _original_indices(self) -> Array:
        """The original of each copy. Consecutive copies share one only if `original_set` has too few images."""
        indices = self._original_set.sample_indices(SYNTHETIC_IMAGE_COUNT)
        return indices[np.arange(SYNTHETIC_IMAGE_COUNT) * len(indices) // SYNTHETIC_IMAGE_COUNT]

    @locked_cached_property
    @override
    def key(self) -> CacheKey:
        return CacheKey(SOURCES, ("altered", _VERSION, list(self._alterations)), self._original_set.key)

    @override
    def read_contents(self) -> SourceContents:
        original_names = self._original_set.image_names[self._original_indices]
        image_names = [f"{label}/{name}" for label, name in zip(self._labels, original_names, strict=True)]
        return SourceContents(image_names, self._labels, list(self._alterations))

    @override
    def compute_digests(self) -> Array:
        original_digests = self._original_set.digests[self._original_indices]
        suffixes = [f"{_VERSION} {label} {row}".encode() for row, label in enumerate(self._labels)]
        digests = [hash_bytes(digest + suffix) for digest, suffix in zip(original_digests, suffixes, strict=True)]
        return np.array(digests, DIGEST_DTYPE)

    @override
    def open(self, row: int) -> Image.Image:
        original = self._original_set.load_image(int(self._original_indices[row]))
        return self._alterations[self._labels[row]](original, np.random.default_rng(row))


def build_altered_set(name: str, original_set: ImageSet, alterations: Mapping[str, Alteration]) -> ImageSet:
    """Return an OOD set of copies of the images of `original_set`, with each of `alterations` in turn."""
    return ImageSet(name, "ood", AlteredSource(original_set, alterations), SetSpec(path=name))
