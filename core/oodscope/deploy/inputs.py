"""Decoding of the inputs of `Guard.check`, in the same way as a study's images. No input is modified or closed."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oodscope.cache.files import get_process_directory
from oodscope.cache.store import CacheStore
from oodscope.data import OutputsFile, SetSpec, open_source
from oodscope.data.decoding.bit_depth import (
    PixelRange,
    compute_extent,
    find_float_white_level,
    find_standard_white_level,
    has_only_undershoot,
)
from oodscope.data.decoding.images import OpenedImage, copy_image, decode_image, open_image
from oodscope.data.decoding.rasters import Bands
from oodscope.data.memory.capture import SetInput, capture_set, is_data_frame, is_path, is_torch_dataset
from oodscope.data.memory.hugging_face import is_hugging_face_dataset
from oodscope.data.memory.samples import is_image, is_labeled_pair, is_single_image, read_undecoded_file, to_numpy
from oodscope.data.memory.snapshots import ImageSnapshot, SourceContext
from oodscope.data.outputs import Outputs
from oodscope.data.readers.archives import is_archive
from oodscope.data.readers.arrays import to_channels_last
from oodscope.data.scan import THUMBNAIL_SIDE_PIXELS
from oodscope.data.source import FileSource, Source
from oodscope.runtime.errors import DataError, InvalidInputError
from oodscope.runtime.lazy_array import Array

# Mean and standard deviation normalisation maps white to 2.6 for ImageNet and to 2.8 for MNIST.
_MAX_NORMALIZED_VALUE = 4
_DATASET_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".npy", ".npz")
_SET_NAME = "images"


def read_inputs(data: SetInput) -> tuple[Sequence[str] | None, Iterable[Any]]:
    """Return the names of the images in `data`, or None if it is not a dataset, and those images for `decode_input`."""
    if isinstance(data, Outputs):
        raise InvalidInputError("A guard runs its own network, so it needs images; got `Outputs`.")
    if is_path(data) and _is_dataset_path(Path(data).expanduser()):
        source = open_source(SetSpec(path=os.fspath(data)), Path.cwd(), _get_store(), "audit")
        return _read_source(source)
    if not (is_torch_dataset(data) or is_hugging_face_dataset(data) or is_data_frame(data) or is_labeled_pair(data)):
        return None, map(_drop_label, _to_image_iterable(data))
    snapshot = capture_set(data, _SET_NAME)
    source = snapshot.open_source(SourceContext(_SET_NAME, "audit", SetSpec(path=_SET_NAME), _get_store()))
    # A guard has its own normalisation, so only a known one is undone. `decode_input` refuses any other.
    return _read_source(source, isinstance(snapshot, ImageSnapshot) and not snapshot.measured_scale)


def _get_store() -> CacheStore:
    return CacheStore(get_process_directory() / "cache")


def _is_dataset_path(path: Path) -> bool:
    if path.is_file():
        return is_archive(path) or path.suffix.lower() in _DATASET_SUFFIXES
    return path.is_dir() or "*" in str(path)


def _read_source(source: Source, keep_tensors: bool = False) -> tuple[Sequence[str], Iterator[Any]]:
    if isinstance(source, OutputsFile):
        raise InvalidInputError("A guard runs its own network, so it needs images; got precomputed features.")

    def read_row(row: int) -> Any:
        if keep_tensors and source.has_tensors:
            return source.read_tensor(row)
        if isinstance(source, FileSource):
            return source.get_path(row)
        encoded_file = source.read_original_bytes(row)
        return source.open(row) if encoded_file is None else encoded_file

    names = [str(name) for name in source.read_contents().image_names]
    return names, map(read_row, range(len(names)))


def _drop_label(item: Any) -> Any:
    return item[0] if isinstance(item, tuple) and len(item) == 2 and not is_image(item[1]) else item


def _to_image_iterable(images: Any) -> Iterable[Any]:
    """Return `images` if it is a batch or an iterable of images, and otherwise a list of that one image."""
    if hasattr(images, "shape") and len(images.shape) in (2, 3):
        is_one_image = len(images.shape) == 2 or is_single_image(images)
    else:
        is_one_image = isinstance(images, str | bytes) or hasattr(images, "read") or not isinstance(images, Iterable)
    return [images] if is_one_image else images


def decode_input(
    image_input: Any, short_side: int, pixel_range: PixelRange | None, bands: Bands, bit_depth: int
) -> tuple[Image.Image, Image.Image]:
    """Return `image_input` decoded for a network that resizes it to `short_side`, and decoded for the thumbnail.

    `pixel_range`, `bands` and `bit_depth` are those of the training set.
    """
    decode = partial(decode_image, pixel_range=pixel_range, bands=bands, bit_depth=bit_depth)
    if isinstance(image_input, str | os.PathLike):
        path = Path(image_input).expanduser()
        return _decode_file(lambda: open_image(path), short_side, decode)
    if isinstance(image_input, Image.Image):
        # The encoded bytes give the same pixels as the path would.
        image_input = read_undecoded_file(image_input) or image_input
    if hasattr(image_input, "read"):
        image_input = image_input.read()
    if isinstance(image_input, bytes):
        return _decode_file(lambda: open_image(io.BytesIO(image_input)), short_side, decode)
    if isinstance(image_input, Image.Image):
        image = decode_image(copy_image(image_input), short_side, pixel_range)
    elif hasattr(image_input, "shape"):
        image = _decode_array(to_numpy(image_input), pixel_range)
    else:
        raise DataError(f"a {type(image_input).__name__}, and not a Pillow image, an array, a path or a file")
    return image, image


def _decode_array(values: Array, pixel_range: PixelRange | None) -> Image.Image:
    """Decode one image array. `pixel_range` is the study's, or None if its training images have 8 bits."""
    if pixel_range is None or pixel_range[0] >= 0:
        values = _clip_undershoot(values)
    (pixels,) = to_channels_last(values[None], "the array")
    samples = np.atleast_3d(pixels)
    if samples.dtype == np.uint8:
        return decode_image(samples)
    return decode_image(samples, pixel_range=_infer_pixel_range(samples, pixel_range))


def _clip_undershoot(values: Array) -> Array:
    """Clip the negative floats that resampling leaves beside edges, but not those of a normalised image."""
    has_negative_floats = values.dtype.kind == "f" and values.min(initial=0) < 0
    return values.clip(min=0) if has_negative_floats and has_only_undershoot(values) else values


def _infer_pixel_range(samples: Array, pixel_range: PixelRange | None) -> PixelRange:
    """Return the values of black and white in `samples`, given the study's `pixel_range`."""
    _, high = compute_extent(samples)
    is_float = samples.dtype.kind == "f"
    float_white_level = find_float_white_level(high) if is_float else None
    is_unit_range = float_white_level == 1
    if pixel_range is not None:
        return (0, 1) if is_unit_range and pixel_range[1] >= 255 else pixel_range
    if is_float and not is_unit_range and high <= _MAX_NORMALIZED_VALUE and (samples % 1).any():
        raise DataError(
            f"the array's values reach {high:.3g}, which fits neither 0 to 1 nor 0 to 255. "
            "Pass pixels that are not normalised, or convert them to uint8"
        )
    # One dark image does not reveal its bit depth, so the smallest white level that covers it is assumed.
    return 0, float_white_level or find_standard_white_level(high) or high


def _decode_file(
    open_file: Callable[[], OpenedImage], short_side: int, decode: Callable[[OpenedImage, int], Image.Image]
) -> tuple[Image.Image, Image.Image]:
    """Return the image that `open_file` opens, decoded for `short_side` and for the thumbnail.

    A JPEG file is decoded twice, because it is decoded at a reduced size that slightly changes its pixels.
    """
    opened_image = open_file()
    image = decode(opened_image, short_side)
    supports_draft_mode = getattr(type(opened_image), "draft", None) is not Image.Image.draft
    thumbnail_source = decode(open_file(), THUMBNAIL_SIDE_PIXELS) if supports_draft_mode else image
    return image, thumbnail_source
