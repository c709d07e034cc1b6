"""Dispatch of a Python object to the code that copies its kind of set."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from oodscope.data.memory import hugging_face
from oodscope.data.memory.features import OutputsSnapshot
from oodscope.data.memory.samples import is_array, is_image, is_labeled_pair, parse_item, to_numpy
from oodscope.data.memory.snapshots import ImageSnapshot, PathTableSnapshot, SetSnapshot
from oodscope.data.memory.spool import Spool
from oodscope.data.outputs import Outputs
from oodscope.data.readers.outputs_file import is_matrix_shape
from oodscope.runtime.errors import DataError, InvalidInputError, OodscopeError

# A path, a torch Dataset or DataLoader, a Hugging Face Dataset, a DataFrame, a list of paths or images, an array,
# a tuple of images and labels, or `Outputs`.
type SetInput = Any


def is_path(data: SetInput) -> bool:
    """Return whether `data` is a path, which needs no copy."""
    return isinstance(data, str | os.PathLike)


def is_data_frame(data: SetInput) -> bool:
    """Return whether `data` is a pandas DataFrame."""
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def is_torch_dataset(data: SetInput) -> bool:
    """Return whether `data` is a `DataLoader`, or a dataset that one accepts and that is no built-in container."""
    if is_array(data) or isinstance(data, Sequence | Mapping) or hasattr(data, "iloc"):
        return False
    if "torch" in sys.modules:
        torch_data = sys.modules["torch"].utils.data
        if isinstance(data, torch_data.DataLoader | torch_data.Dataset):
            return True
    return hasattr(data, "__getitem__") and hasattr(data, "__len__")


@contextmanager
def name_set_in_errors(name: str) -> Iterator[None]:
    """Prefix the message of each `OodscopeError` in the enclosed code with the set's `name`."""
    try:
        yield
    except OodscopeError as error:
        prefix = f'Set "{name}": '
        raise type(error)(prefix + str(error).removeprefix(prefix)) from error


def capture_set(data: SetInput, name: str) -> SetSnapshot:
    """Copy `data`, which is no path. `name` is the set's name in messages."""
    with name_set_in_errors(name):
        hugging_face.check_single_split(data)
        if isinstance(data, Outputs):
            return OutputsSnapshot.from_outputs(data)
        if is_labeled_pair(data):
            images, labels = data
            return _capture_labeled_pair(images, labels, name)
        if is_array(data) and _is_numeric(data):
            return _capture_array(data, None, name)
        if is_data_frame(data):
            return _capture_data_frame(data)
        is_hugging_face = hugging_face.is_hugging_face_dataset(data)
        if is_hugging_face and not hugging_face.has_user_transform(data):
            return _capture_items(hugging_face.disable_decoding(data), hugging_face.read_class_names(data))
        if is_hugging_face or is_torch_dataset(data):
            from oodscope.data.memory.loaders import capture_loader  # imports torch

            return capture_loader(data, f"Reading {name}")
        if is_image(data) and not is_array(data):
            return _capture_items([data])
        if isinstance(data, Iterable) and not isinstance(data, Mapping):
            return _capture_items(sorted(data) if isinstance(data, set | frozenset) else data)
        raise InvalidInputError(
            f"it is of type {type(data).__name__}. Give a path, a Dataset, a DataLoader, a DataFrame of paths, a list "
            "of paths or images, an array, or `Outputs`."
        )


def _is_numeric(values: Any) -> bool:
    return getattr(values.dtype, "kind", "f") in "fiub"  # A torch dtype has no `kind`.


def _capture_labeled_pair(images: Any, labels: Any, name: str) -> SetSnapshot:
    label_values = labels if isinstance(labels, list) else to_numpy(labels).ravel().tolist()
    if len(images) != len(label_values):
        raise DataError(f"it has {len(images):,} images, but {len(label_values):,} labels.")
    if is_array(images) and _is_numeric(images):
        return _capture_array(images, label_values, name)
    return _capture_items(zip(images, label_values, strict=True))


def _capture_array(values: Any, labels: list[Any] | None, name: str) -> SetSnapshot:
    """Copy a matrix of features, or an array with one image per row."""
    shape = tuple(values.shape)
    if is_matrix_shape(shape):
        features = to_numpy(values).reshape(shape[:2])
        return OutputsSnapshot.from_outputs(Outputs(features, labels=labels, name=name))  # type: ignore[arg-type]
    if len(shape) not in (3, 4):
        raise DataError(f"it has the shape {shape}, but images need N×C×H×W, N×H×W×C or N×H×W, and features N×D.")
    return _capture_items(values if labels is None else zip(values, labels, strict=True))


def _capture_data_frame(frame: Any) -> SetSnapshot:
    if frame.empty:
        raise DataError("it holds no images.")
    columns = {str(name): cells.astype(object).where(cells.notna(), None).tolist() for name, cells in frame.items()}
    if any(is_image(cells[0]) for cells in columns.values()):
        return _capture_items(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    scalar_columns = {name: cells for name, cells in columns.items() if not any(is_array(cell) for cell in cells)}
    return PathTableSnapshot("the DataFrame", scalar_columns, Path.cwd())


def _capture_items(items: Iterable[Any], class_names: Mapping[str, Sequence[str]] | None = None) -> SetSnapshot:
    """Copy `items`. If all of them are paths, the files are not copied."""
    samples = map(parse_item, items)
    leading_samples = []
    for sample in samples:
        leading_samples.append(sample)
        if not isinstance(sample.image, Path) or sample.name:
            break
    else:
        if leading_samples and not class_names:
            column_names = dict.fromkeys(name for sample in leading_samples for name in sample.columns)
            columns = {name: [sample.columns.get(name) for sample in leading_samples] for name in column_names}
            paths = [str(sample.image) for sample in leading_samples]
            return PathTableSnapshot("the list", {**columns, "path": paths}, Path.cwd())
    spool = Spool(chain(leading_samples, samples))
    return ImageSnapshot(spool, spool.images, class_names or {})
