"""A user's transform from images to a model's input tensors, and the source that applies it."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, override

import numpy as np
from PIL import Image

from oodscope.cache.keys import SOURCES, CacheKey, hash_bytes, hash_json
from oodscope.cache.rows import DIGEST_DTYPE
from oodscope.data.decoding.bit_depth import PixelRange
from oodscope.data.decoding.images import OpenedImage, build_decoder_key, decode_image
from oodscope.data.decoding.rasters import Bands
from oodscope.data.memory.samples import is_array, parse_item, to_numpy
from oodscope.data.memory.scale import TensorScale, compute_channel_extents, infer_scale, select_display_channels
from oodscope.data.source import MetadataColumns, Source, SourceContents
from oodscope.runtime.errors import DataError, UserCodeError
from oodscope.runtime.fingerprint import compute_fingerprint
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property

# The number of images that are computed again to detect random augmentation. The second count applies if a transform's
# name suggests randomness, so that one with a low probability is detected too.
REPEAT_COUNT = 64
THOROUGH_REPEAT_COUNT = 2048
_PROBE_IMAGE_SIZE = (64, 64)
_RANDOM_TRANSFORM_NAME = re.compile("Rand|Augment|AugMix|Jitter|Noise|GaussianBlur|Elastic|Flip|Dropout|CutMix|MixUp")
_CHILD_ATTRIBUTES = ("dataset", "datasets", "transform", "transforms")


def list_random_transforms(root: Any) -> list[str]:
    """Return the class names of the transforms in the dataset or transform `root` that are random by their names."""

    def iter_names(node: Any) -> Iterator[str]:
        if isinstance(node, list | tuple):
            children = list(node)
        else:
            yield type(node).__name__
            children = [vars(node)[name] for name in _CHILD_ATTRIBUTES if name in getattr(node, "__dict__", ())]
        for child in children:
            yield from iter_names(child)

    return list(dict.fromkeys(filter(_RANDOM_TRANSFORM_NAME.search, iter_names(root))))


def build_augmentation_error(symptom: str, root: Any) -> DataError:
    """Return the error for a dataset or transform `root` whose results are random."""
    names = list_random_transforms(root)
    cause = f"because of {', '.join(names)}" if names else "so it applies random augmentation"
    return DataError(
        f"{symptom}, {cause}. Scores would then be random. Use the deterministic transform that you evaluate with, "
        "for the training set too."
    )


@dataclass(frozen=True, eq=False)
class ImageTransform:
    """A private copy of a user's function from a Pillow image to a tensor.

    Attributes:
        function: The function.
        mode: The Pillow mode of its input.
        input_size: The size to which an image is resized first, if its tensor would not have `tensor_shape`.
        tensor_shape: The shape of the tensors of the dataset that the function was taken from, if they have one shape.
        fingerprint: The hash of the function's code and parameters.
    """

    function: Callable[[Image.Image], Any]
    mode: str
    input_size: tuple[int, int] = _PROBE_IMAGE_SIZE
    tensor_shape: tuple[int, ...] | None = None
    fingerprint: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "function", copy.deepcopy(self.function))
        object.__setattr__(self, "fingerprint", compute_fingerprint(self.function))

    @property
    def digest(self) -> str:
        """A hash of everything that determines the tensors."""
        return hash_json(self.fingerprint, self.mode, self.tensor_shape and (self.input_size, self.tensor_shape))

    def compute_probe_tensor(self) -> Array:
        """Return the tensor of a fixed noise image."""
        width, height = self.input_size
        return self(Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)))

    def __call__(self, image: Image.Image) -> Array:
        """Return the float32 tensor of `image`."""
        image = image.convert(self.mode)
        tensor = self._apply_function(image)
        if self.tensor_shape in (None, tensor.shape):
            return tensor
        return self._apply_function(image.resize(self.input_size, Image.Resampling.BICUBIC))

    def _apply_function(self, image: Image.Image) -> Array:
        try:
            tensor = self.function(image)
        except Exception as error:
            raise UserCodeError(
                f"`transform` failed on a Pillow image of mode {image.mode} and size {image.size}: "
                f"{type(error).__name__}: {error}"
            ) from error
        if not is_array(tensor) or tensor.ndim not in (2, 3):
            description = f"shape {tuple(tensor.shape)}" if is_array(tensor) else f"a {type(tensor).__name__}"
            raise UserCodeError(f"`transform` must return a tensor of shape (C, H, W), but returns {description}.")
        return np.array(to_numpy(tensor), np.float32, order="C")

    def check_deterministic(self) -> None:
        """Raise `DataError` if repeated calls give different tensors."""
        expected = self.compute_probe_tensor()
        repeat_count = THOROUGH_REPEAT_COUNT if list_random_transforms(self.function) else REPEAT_COUNT
        if not all(np.array_equal(self.compute_probe_tensor(), expected) for _ in range(repeat_count)):
            raise build_augmentation_error("`transform` gives different tensors for one image", self.function)

    def measure_scale(self) -> TensorScale | None:
        """Return the values that black and white images get, or None if the function does not keep them apart."""
        levels = []
        for color in ("black", "white"):
            with np.errstate(all="ignore"):
                channels = select_display_channels(self(Image.new("RGB", self.input_size, color)))
            center_pixel = channels[:, channels.shape[1] // 2, channels.shape[2] // 2]
            levels.append(np.broadcast_to(center_pixel, 3))
        black, white = levels
        if not np.isfinite(levels).all() or np.isclose(black, white, atol=1e-3).any():
            return None
        return TensorScale(tuple(black.tolist()), tuple(white.tolist()))

    def estimate_scale(self) -> TensorScale:
        """Return `measure_scale`, or else the scale of the tensor of a noise image."""
        return self.measure_scale() or infer_scale(compute_channel_extents(self.compute_probe_tensor())[None])


def find_dataset_transform(dataset: Any, index: int, tensor_shape: tuple[int, ...] | None) -> ImageTransform | None:
    """Return the `transform` of `dataset`, if it takes a Pillow image and item `index` holds its result unchanged."""
    transform: Any = getattr(dataset, "__dict__", {}).get("transform")
    input_images = []

    def record_call(image: Any) -> Any:
        input_images.append(image.copy())
        return transform(image)

    with suppress(Exception):  # The attribute can have any meaning and signature.
        probe_dataset = copy.copy(dataset)
        probe_dataset.transform = record_call
        expected: Any = parse_item(probe_dataset[index]).image
        (image,) = input_images
        candidate = ImageTransform(transform, image.mode, image.size, tensor_shape)
        if isinstance(image, Image.Image) and np.array_equal(candidate(image), expected):
            return candidate
    return None


class TransformedSource(Source):
    """The images of `source` as `transform` gives them, so that they are comparable with sets of tensors."""

    has_tensors = True

    def __init__(
        self,
        source: Source,
        transform: ImageTransform,
        scale: TensorScale,
        pixel_range: PixelRange | None,
        bands: Bands,
    ) -> None:
        super().__init__(source.files, source.store)
        self._source = source
        self._transform = transform
        self._scale = scale
        self._pixel_range = pixel_range
        self._bands = bands
        self._settings_digest = hash_json(transform.digest, asdict(scale), pixel_range, bands, build_decoder_key().hash)
        self.is_builtin = source.is_builtin
        self.skipped_files = source.skipped_files
        self.added_count = source.added_count

    @property
    @override
    def base_source(self) -> Source:
        return self._source.base_source

    @locked_cached_property
    @override
    def key(self) -> CacheKey:
        return CacheKey(SOURCES, ("transformed", self._settings_digest), self._source.key)

    @override
    def read_contents(self) -> SourceContents:
        return self._source.read_contents()

    @override
    def read_metadata(self) -> MetadataColumns:
        return self._source.read_metadata()

    @override
    def compute_digests(self) -> Array:
        suffix = self._settings_digest.encode()
        return np.array([hash_bytes(digest + suffix) for digest in self._source.get_digests()], DIGEST_DTYPE)

    @override
    def compute_identities(self, digests: Array) -> Array:
        return self._source.compute_identities(self._source.get_digests())

    @locked_cached_property
    def _tensor_row_count(self) -> int:
        """The number of leading rows that are already tensors, as when a refit has appended files to tensors."""
        return len(self.base_source.get_digests()) if self.base_source.has_tensors else 0

    @override
    def read_tensor(self, row: int) -> Array:
        if row < self._tensor_row_count:
            return self.base_source.read_tensor(row)
        return self._transform(decode_image(self._source.open(row), None, self._pixel_range, self._bands))

    @override
    def open(self, row: int) -> OpenedImage:
        return self._scale.to_image(self.read_tensor(row))

    @override
    def get_path(self, row: int) -> Path:
        return self._source.get_path(row)

    @override
    def read_original_bytes(self, row: int) -> bytes | None:
        return self._source.read_original_bytes(row)
