"""Sources whose images are the rows of one array, as in IDX, `.npy` and `.npz` files."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.data.decoding.bit_depth import has_only_undershoot
from oodscope.data.decoding.images import OpenedImage
from oodscope.data.readers.array_files import (
    read_array,
    read_array_names,
    read_array_shapes,
    read_npz,
    read_npz_columns,
)
from oodscope.data.source import (
    UNLABELED,
    MetadataColumns,
    Source,
    SourceContents,
    compute_row_digests,
    list_classes,
    to_label_names,
)
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property

IMAGE_ARRAY_NAMES = ("images", "x", "X", "data", "arr_0")
LABEL_ARRAY_NAMES = ("labels", "y", "targets", "arr_1")
_UINT16_TO_UINT8_DIVISOR = 65535 // 255


def parse_label_array(
    row_count: int, values: Array | None, source_name: str, class_names: Sequence[str] = ()
) -> list[str]:
    """Convert `values`, of shape (row_count,) or (row_count, 1), to label names. None gives unlabelled rows."""
    if values is None:
        return [UNLABELED] * row_count
    if values.shape not in ((row_count,), (row_count, 1)):
        raise DataError(
            f"{source_name} has {row_count} rows, but its labels have shape {values.shape}. Give one label per row."
        )
    return to_label_names(values.ravel().tolist(), class_names)


def to_channels_last(pixels: Array, source_name: str) -> Array:
    """Validate `pixels`, with channels first or last, and return them as N × H × W or N × H × W × (3 or 4)."""
    shape = pixels.shape
    if shape[2:] == (1, 1):
        raise DataError(f'{source_name} has shape {shape}, as pooled features do. Name that array "features".')
    if pixels.ndim == 4 and shape[3] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 1, 3)
    if pixels.ndim == 4 and pixels.shape[3] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim < 3 or pixels.shape[3:] not in ((), (3,), (4,)) or 0 in shape[1:]:
        raise DataError(f"{source_name} has shape {shape}, but images need N×H×W, N×H×W×C or N×C×H×W.")
    if not _has_pixel_values(pixels):
        raise DataError(f"{source_name} must hold pixels, such as 0 to 255 or 0 to 1, not normalised ones.")
    return pixels * np.uint8(255) if pixels.dtype == bool else pixels


def _has_pixel_values(pixels: Array) -> bool:
    if pixels.dtype.kind != "f":
        return pixels.dtype.kind in "iub"
    return bool(pixels.min(initial=0) >= 0) or has_only_undershoot(pixels)  # Both are false for NaN.


class ImageArrays(NamedTuple):
    """N images, their N labels if there are any, and the class names that integer labels index."""

    pixels: Array
    labels: Array | None
    class_names: Sequence[str]


class ArraySource(Source):
    """A source in which each image is one row of an array."""

    @abstractmethod
    def load_arrays(self) -> ImageArrays:
        """Return the arrays as stored, with channels first or last."""

    @property
    def display_name(self) -> str:
        """The name of the source in messages and in its image names."""
        return self.files[0].name

    @locked_cached_property
    def _arrays(self) -> ImageArrays:
        arrays = self.load_arrays()
        return arrays._replace(pixels=to_channels_last(arrays.pixels, self.display_name))

    @override
    def read_contents(self) -> SourceContents:
        pixels, label_values, class_names = self._arrays
        labels = parse_label_array(len(pixels), label_values, self.display_name, class_names)
        image_names = [f"{self.display_name}#{row}" for row in range(len(pixels))]
        return SourceContents(image_names, labels, class_names or list_classes(labels))

    @override
    def compute_digests(self) -> Array:
        return compute_row_digests(self._arrays.pixels)

    @override
    def compute_identities(self, digests: Array) -> Array:
        key = CacheKey(METADATA, "identities", self.key)
        return self.store.get_or_compute(key, lambda: {"all": self._hash_as_uint8(digests)})["all"]

    def _hash_as_uint8(self, digests: Array) -> Array:
        """Hash each image as uint8, so that its dtype does not matter. Return `digests` if it cannot be converted."""
        pixels = self._arrays.pixels
        if pixels.dtype == np.uint16 and pixels.max() > 255:
            return compute_row_digests((pixels // _UINT16_TO_UINT8_DIVISOR).astype(np.uint8))
        if pixels.dtype == np.uint8 or not 0 <= pixels.min() <= pixels.max() <= 255:
            return digests
        scale = 255 if pixels.dtype.kind == "f" and pixels.max() <= 1 else 1
        uint8_pixels = np.rint(pixels * np.float32(scale)).astype(np.uint8)
        return compute_row_digests(uint8_pixels)

    @override
    def open(self, row: int) -> OpenedImage:
        return np.atleast_3d(self._arrays.pixels[row])


class ArrayFileSource(ArraySource):
    """An array source whose `files` are the file of images, and optionally a file of labels."""

    @override
    def load_arrays(self) -> ImageArrays:
        path = self.get_verified_path(0)
        labels = read_array(self.get_verified_path(1)) if len(self.files) > 1 else None
        if path.suffix.lower() != ".npz":
            return ImageArrays(read_array(path), labels, [])
        arrays = read_npz(path, *IMAGE_ARRAY_NAMES, *LABEL_ARRAY_NAMES, "classes")
        pixels = next((arrays[name] for name in IMAGE_ARRAY_NAMES if name in arrays), None)
        if pixels is None:
            listing = ", ".join(read_array_names(path))
            raise DataError(f'{path} has no array named "features" or "images". It holds: {listing}.')
        labels = next((arrays[name] for name in LABEL_ARRAY_NAMES if name in arrays), labels)
        class_values = np.ravel(arrays.get("classes", [])).tolist()
        return ImageArrays(pixels, labels, to_label_names(class_values))

    @override
    def read_metadata(self) -> MetadataColumns:
        if self.files[0].suffix.lower() != ".npz":
            return {}
        path = self.get_verified_path(0)
        shapes = read_array_shapes(path)
        row_count = next(shapes[name][0] for name in IMAGE_ARRAY_NAMES if name in shapes)
        return read_npz_columns(path, row_count, [*LABEL_ARRAY_NAMES, "classes"])
