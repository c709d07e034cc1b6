"""Parsing of the items and batches that a dataset yields into images and their scalar columns."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oodscope.data.decoding.images import copy_image, decode_image, load_pixels
from oodscope.data.memory.scale import IMAGE_CHANNEL_COUNTS
from oodscope.data.readers.arrays import to_channels_last
from oodscope.data.readers.columns import PATH_HEADINGS, find_columns
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array

LABEL_COLUMN = "label"
# The keys under which a dictionary holds its image, in order of preference: a preprocessed tensor comes first.
IMAGE_HEADINGS = ("pixelvalues", "image", "images", "img", "x", "input", "inputs", "data", *PATH_HEADINGS)
_LABEL_ALIASES = ("y", "targets")


@dataclass(frozen=True)
class Sample:
    """One item of a dataset.

    Attributes:
        image: A path, an encoded file, an integer image of shape (H, W) or (H, W, C), or a float32 tensor.
        columns: The item's scalar values, such as its label.
        name: The image's file name, or "" if it has none.
    """

    image: Path | bytes | Array
    columns: dict[str, Any]
    name: str = ""


def to_numpy(values: Any) -> Array:
    """Convert an array, or a torch tensor on any device, to a NumPy array that may share its memory."""
    if not hasattr(values, "detach"):
        return np.asarray(values)
    tensor = values.detach().cpu()
    is_low_precision = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
    return np.asarray((tensor.float() if is_low_precision else tensor).numpy())


def is_array(value: Any) -> bool:
    """Return whether `value` is a NumPy array or a torch tensor."""
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def is_image(value: Any) -> bool:
    """Return whether `value` has the type of one image: a Pillow image, a file, or an array with 2 or 3 axes."""
    if is_array(value):
        return value.ndim in (2, 3)
    return isinstance(value, Image.Image | bytes | io.IOBase) or _is_encoded_cell(value)


def is_single_image(value: Any) -> bool:
    """Return whether `value` is one image and not a set. A matrix counts as features, and so as a set."""
    if is_array(value):
        return value.ndim == 3 and (value.shape[0] in IMAGE_CHANNEL_COUNTS or value.shape[2] in IMAGE_CHANNEL_COUNTS)
    return is_image(value)


def _is_encoded_cell(value: Any) -> bool:
    """Return whether `value` is an undecoded cell of a Hugging Face `Image` column."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def parse_item(item: Any) -> Sample:
    """Parse an image, an (image, label, ...) tuple, or a dictionary that contains an image."""
    image = item
    values: dict[Any, Any] = {}
    if isinstance(item, tuple | list) and item:
        image = item[0]
        if len(item) > 1 and not isinstance(item[1], Mapping):
            values[LABEL_COLUMN] = _decode_one_hot(item[1])
        for element in item[1:]:
            if isinstance(element, Mapping):
                values.update(element)
    if isinstance(image, Mapping) and not _is_encoded_cell(image):
        values = dict(image) | values
        image = values.pop(_find_image_key(image))
    columns = {str(name): _to_scalar(value) for name, value in values.items() if _is_scalar(value)}
    for alias in _LABEL_ALIASES:
        if isinstance(columns.get(alias), int | str) and LABEL_COLUMN not in columns and "x" not in columns:
            columns[LABEL_COLUMN] = columns.pop(alias)
    name = image["path"] if _is_encoded_cell(image) else getattr(image, "filename", "")
    return Sample(_convert_image(image), columns, name if isinstance(name, str) else "")


def parse_batch(batch: Any) -> list[Sample]:
    """Parse the result of a `collate_fn`: a list of items, or an array, tuple or dictionary of batched values."""
    is_item_list = isinstance(batch, list) and all(
        isinstance(item, tuple | Mapping) or is_image(item) for item in batch
    )
    if is_item_list:
        return [parse_item(item) for item in batch]
    images = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(images, Mapping):
        images = images[_find_image_key(images)]
    if not (is_array(images) or isinstance(images, tuple | list)):
        raise DataError(f"its batches hold a {type(images).__name__}, but must be tensors, tuples or dictionaries.")
    row_count = len(images)
    if isinstance(batch, tuple | list):
        items = [tuple(_select_row(values, row, row_count) for values in batch) for row in range(row_count)]
    else:
        items = [_select_row(batch, row, row_count) for row in range(row_count)]
    return [parse_item(item) for item in items]


def parse_item_or_batch(value: Any) -> list[Sample]:
    """Parse what a dataset yields to a loader with `batch_size=None`. A batch has an array with four axes."""
    elements = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else [value]
    is_batch = any(is_array(element) and element.ndim == 4 for element in elements)
    return parse_batch(value) if is_batch else [parse_item(value)]


def _select_row(values: Any, row: int, row_count: int) -> Any:
    """Return `row` of the batched `values`, or None if they do not have `row_count` rows."""
    if isinstance(values, Mapping):
        return {name: _select_row(column, row, row_count) for name, column in values.items()}
    has_rows = values.ndim > 0 if is_array(values) else isinstance(values, tuple | list)
    return values[row] if has_rows and len(values) == row_count else None


def _find_image_key(item: Mapping[Any, Any]) -> Any:
    names = [name for name in item if isinstance(name, str)]
    candidates = [name for name in find_columns(IMAGE_HEADINGS, names) if not isinstance(item[name], int | float)]
    decoded_candidates = [name for name in candidates if not isinstance(item[name], str | os.PathLike)]
    if decoded_candidates:
        return decoded_candidates[0]
    image_keys = [name for name, value in item.items() if is_image(value) or getattr(value, "ndim", 0) == 4]
    if len(image_keys) == 1:
        return image_keys[0]
    if candidates and not image_keys:
        return candidates[0]
    raise DataError(f'its items have the keys {list(item)}. Put the image under "image" or "pixel_values".')


def _decode_one_hot(label: Any) -> Any:
    """Return the index of the 1 in a one-hot vector, and any other `label` unchanged."""
    if not is_array(label) or label.ndim != 1 or len(label) < 2:
        return label
    values = to_numpy(label)
    return int(values.argmax()) if np.count_nonzero(values) == values.max() == 1 else label


def _is_scalar(value: Any) -> bool:
    if is_array(value):
        return tuple(value.shape) in ((), (1,))
    return value is None or isinstance(value, str | int | float | date | np.generic | os.PathLike)


def _to_scalar(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if is_array(value) or isinstance(value, np.number | np.bool_ | np.str_) else value


def read_undecoded_file(image: Image.Image) -> bytes | None:
    """Return the file of an `image` whose first frame is open but not decoded yet, or else None."""
    file = getattr(image, "fp", None)
    if not (file and getattr(image, "tile", None)) or image.tell():
        return None
    file.seek(0)
    return bytes(file.read())


def _convert_image(image: Any) -> Path | bytes | Array:
    if is_array(image):
        return convert_array(to_numpy(image))
    if isinstance(image, Image.Image):
        return read_undecoded_file(image) or _convert_pillow_image(image)
    if _is_encoded_cell(image):
        return image["bytes"] or (Path(image["path"]) if image["path"] else b"")
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, io.IOBase):
        image = image.read()
    if isinstance(image, bytes):
        return image
    raise DataError(f"it holds a {type(image).__name__}, but an image is a tensor, an array, a Pillow image or a path.")


def convert_array(values: Array) -> Array:
    """Return a copy of `values`: a float32 tensor of the same shape, or an integer image with its channels last."""
    if values.ndim not in (2, 3) or 0 in values.shape:
        raise DataError(
            f"it holds an array of shape {values.shape}, but an image has the shape (C, H, W), (H, W, C) or (H, W). "
            "Give features as one array of shape (N, D), or as `Outputs`."
        )
    if values.dtype.kind == "f":
        return np.array(values, np.float32, order="C")
    return np.array(to_channels_last(values[None], "one image")[0], order="C")


def _convert_pillow_image(image: Image.Image) -> bytes | Array:
    if image.mode == "F":  # As an array, it would be taken for a tensor.
        buffer = io.BytesIO()
        image.save(buffer, "tiff")
        return buffer.getvalue()
    if image.mode == "L" or image.mode.startswith("I"):
        return convert_array(np.asarray(load_pixels(copy_image(image))))
    return np.asarray(decode_image(copy_image(image)))


def is_labeled_pair(data: Any) -> bool:
    """Return whether `data` is a tuple of images or feature vectors, and a list, array or Series of their labels."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    _, labels = data
    if isinstance(labels, list):
        return all(map(_is_scalar, labels))
    shape = tuple(getattr(labels, "shape", ()))
    return len(shape) > 0 and shape[1:] in ((), (1,))
