"""The reader of precomputed features and logits: `.npz`, `.npy`, `.pt`, safetensors, or Parquet list columns."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np

from oodscope.cache.store import CacheStore
from oodscope.data.decoding.errors import UnreadableImageError
from oodscope.data.decoding.images import OpenedImage, open_image
from oodscope.data.outputs import FROZEN_LAYER, INNER_LAYER_DEPTHS, PIXELS_LAYER, Outputs
from oodscope.data.readers import parquet
from oodscope.data.readers.array_files import read_array, read_array_shapes, read_npy, read_npz, read_npz_columns
from oodscope.data.readers.arrays import IMAGE_ARRAY_NAMES, LABEL_ARRAY_NAMES, parse_label_array
from oodscope.data.readers.columns import LabelColumnSelector
from oodscope.data.source import (
    MetadataColumns,
    Source,
    SourceContents,
    compute_row_digests,
    list_classes,
    read_file_bytes,
    to_label_names,
)
from oodscope.data.text import find_existing_file
from oodscope.runtime.errors import DataError, OodscopeError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property

logger = logging.getLogger(__name__)

OUTPUT_FIELDS = ("features", "logits", "labels", "paths", "head_weight", "head_bias")
TORCH_SUFFIXES = (".pt", ".pth")
_FEATURE_ARRAY_NAMES = ("embeddings", "embedding", "feats", "feature", *IMAGE_ARRAY_NAMES[1:])
# Built-in detectors assume that oodscope computed these layers, so a user's array of such a name gets a prefix.
_RESERVED_LAYER_NAMES = (FROZEN_LAYER, PIXELS_LAYER, *INNER_LAYER_DEPTHS)
_MAX_LISTED_ARRAYS = 10
Shapes = Mapping[str, tuple[int, ...]]


def is_matrix_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is N × D, with any number of trailing axes of size 1, as after global pooling."""
    return len(shape) >= 2 and set(shape[2:]) <= {1}


def find_feature_array_name(shapes: Shapes) -> str | None:
    """Return the name in `shapes` of the feature matrix. In a file that has images, only "features" is accepted."""
    if "features" in shapes:
        return "features"
    image_shapes = [shapes[name] for name in IMAGE_ARRAY_NAMES if name in shapes]
    if any(len(shape) > 2 and not is_matrix_shape(shape) for shape in image_shapes):
        return None
    return next((name for name in _FEATURE_ARRAY_NAMES if is_matrix_shape(shapes.get(name, ()))), None)


class _ArrayReader(NamedTuple):
    shapes: Shapes
    read: Callable[[str], Array]


class OutputsFile(Source):
    """A source of precomputed outputs. `files` is the file of features, and optionally a file of labels."""

    def __init__(self, files: Sequence[Path], store: CacheStore, selector: LabelColumnSelector | None = None) -> None:
        super().__init__(files, store)
        self._selector = selector or LabelColumnSelector(is_required=False)

    @override
    def get_naming_parameters(self) -> Any:
        return [super().get_naming_parameters(), self._selector.configured_column]

    @locked_cached_property
    def _reader(self) -> _ArrayReader:
        path = self.get_verified_path(0)
        if path.suffix.lower() == ".npz":  # the only format whose arrays are read one at a time
            return _ArrayReader(read_array_shapes(path), lambda name: read_npz(self.get_verified_path(0), name)[name])
        arrays = _read_all_arrays(path, self._selector)
        return _ArrayReader({name: array.shape for name, array in arrays.items()}, arrays.__getitem__)

    @locked_cached_property
    def _array_name_by_field(self) -> dict[str, str]:
        """The name in the file of each of the `OUTPUT_FIELDS` that it has."""
        path = self.files[0]
        shapes = self._reader.shapes
        feature_name = find_feature_array_name(shapes)
        if feature_name is not None and not shapes[feature_name]:
            self._reader.read(feature_name)  # Raises the specific error if the array is corrupt.
        if feature_name is None or not is_matrix_shape(shapes[feature_name]):
            descriptions = [f"{name} {shape}" for name, shape in shapes.items()]
            listing = ", ".join(descriptions[:_MAX_LISTED_ARRAYS]) or "no array"
            raise DataError(f'{path} needs an array named "features" with a row for each image. It holds: {listing}.')
        name_by_field = {field: field for field in OUTPUT_FIELDS if field in shapes}
        name_by_field["features"] = feature_name
        # In a file that uses the documented names, an array such as "y" need not be the labels.
        accepts_label_aliases = feature_name != "features" or path.suffix.lower() in TORCH_SUFFIXES
        label_names = [name for name in LABEL_ARRAY_NAMES if name in shapes]
        if accepts_label_aliases and label_names:
            name_by_field["labels"] = label_names[0]
        return name_by_field

    @locked_cached_property
    def arrays(self) -> dict[str, Array]:
        """The `OUTPUT_FIELDS` that the file has, with "features" reshaped to N × D."""
        arrays = {field: self._reader.read(name) for field, name in self._array_name_by_field.items()}
        arrays["features"] = arrays["features"].reshape(arrays["features"].shape[:2])
        if len(self.files) > 1:
            arrays["labels"] = read_array(self.get_verified_path(1))
        row_count = len(arrays["features"])
        for field in ("logits", "paths"):
            if field in arrays and arrays[field].shape[:1] != (row_count,):
                raise DataError(
                    f"{self.files[0]} has {row_count} rows of features, but {field} of shape {arrays[field].shape}."
                )
        return arrays

    @locked_cached_property
    def layers(self) -> dict[str, Array]:
        """The file's other numeric arrays with one row per image, as N × D. Invalid ones are skipped with a warning."""
        row_count = len(self.arrays["features"])
        layers = {}
        for name, shape in self._reader.shapes.items():
            has_layer_shape = shape[:1] == (row_count,) and 0 not in shape and set(shape[2:]) <= {1}
            if name in self._array_name_by_field.values() or not has_layer_shape:
                continue
            try:
                values = self._reader.read(name).reshape(row_count, -1)
            except OodscopeError as error:
                logger.warning(f'"{name}" is not used as a layer. {error}')
                continue
            if values.dtype.kind not in "fiub":
                continue
            if np.isfinite([values.min(), values.max()]).all():
                layers[f"given:{name}" if name in _RESERVED_LAYER_NAMES else name] = values
            else:
                logger.warning(f'"{name}" in {self.files[0]} is not used as a layer, since it holds NaN or infinity.')
        return layers

    def read_outputs(self, rows: Array, /, layers: Mapping[str, Array] | None = None, **fields: Any) -> Outputs:
        """Return the outputs at `rows` of the file, with additional `layers` and other `fields` of `Outputs`."""
        arrays = self.arrays
        # A slice makes no copy, so a memory-mapped file stays mapped.
        selects_all_rows = np.array_equal(rows, np.arange(len(arrays["features"])))
        selection = slice(None) if selects_all_rows else rows
        file_layers = {name: values[selection] for name, values in self.layers.items()}
        return Outputs(
            arrays["features"][selection],
            arrays["logits"][selection] if "logits" in arrays else None,
            head_weight=arrays.get("head_weight"),
            head_bias=arrays.get("head_bias"),
            layers=file_layers | dict(layers or {}),
            **fields,
        )

    @locked_cached_property
    def paths(self) -> list[str] | None:
        """The image path of each row, or None if the file has no paths."""
        return to_label_names(self.arrays["paths"].ravel().tolist()) if "paths" in self.arrays else None

    @override
    def read_contents(self) -> SourceContents:
        row_count = len(self.arrays["features"])
        file_name = self.files[0].name
        labels = parse_label_array(row_count, self.arrays.get("labels"), file_name)
        image_names = self.paths or [f"{file_name}#{row}" for row in range(row_count)]
        return SourceContents(image_names, labels, list_classes(labels))

    @override
    def read_metadata(self) -> MetadataColumns:
        suffix = self.files[0].suffix.lower()
        if suffix == ".npz":
            shapes = self._reader.shapes
            field_names = self._array_name_by_field
            row_count = shapes[field_names["features"]][0]
            columns = read_npz_columns(self.get_verified_path(0), row_count, [*field_names.values(), "classes"])
            # Numeric arrays are `layers`.
            return {name: values for name, values in columns.items() if values.dtype.kind in "UM"}
        if suffix != ".parquet":
            return {}
        path = self.get_verified_path(0)
        with parquet.open_parquet(path) as file:
            return dict(parquet.read_metadata_table(file, parquet.find_label_column(path, file, self._selector)))

    @override
    def compute_digests(self) -> Array:
        return compute_row_digests(self.arrays["features"])

    def find_image_file(self, row: int) -> Path | None:
        """Return the image file that `paths` names for `row`, relative to the outputs file, if it exists."""
        return find_existing_file(self.paths[row], self.files[0].parent) if self.paths else None

    @override
    def open(self, row: int) -> OpenedImage:
        path = self.find_image_file(row)
        if path is None:
            raise UnreadableImageError("a row of features with no image file")
        return open_image(path)

    @override
    def get_path(self, row: int) -> Path:
        return self.find_image_file(row) or self.files[0]

    @override
    def read_original_bytes(self, row: int) -> bytes | None:
        path = self.find_image_file(row)
        return None if path is None else read_file_bytes(path)


def _read_all_arrays(path: Path, selector: LabelColumnSelector) -> dict[str, Array]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {"features": read_npy(path)}
    if suffix == ".safetensors":
        return _read_safetensors(path)
    if suffix == ".parquet":
        return _read_parquet(path, selector)
    if suffix in TORCH_SUFFIXES:
        from oodscope.data.readers.torch_files import read_torch_arrays

        return read_torch_arrays(path)
    raise DataError(f"{path} is not an outputs file. Use one of .npz, .npy, .safetensors, .parquet, .pt, .pth.")


def _read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(path)
    except (SafetensorError, TypeError, OSError) as error:
        raise DataError(f"Cannot read {path}: {error}. It must be complete, and hold no bfloat16.") from error


def _read_parquet(path: Path, selector: LabelColumnSelector) -> dict[str, Array]:
    with parquet.open_parquet(path) as file:
        list_columns = parquet.find_list_columns(file)
        feature_columns = [name for name in list_columns if name != "logits"]
        if "features" in list_columns:
            feature_columns = ["features"]
        if len(feature_columns) != 1:
            raise DataError(f'{path} needs a column of images or their paths, or a list column named "features".')
        labels, _ = parquet.read_labels(file, parquet.find_label_column(path, file, selector))
        arrays = {"labels": np.array(labels, str), "features": _read_matrix_column(path, file, feature_columns[0])}
        if "logits" in list_columns:
            arrays["logits"] = _read_matrix_column(path, file, "logits")
        if image_paths := parquet.read_paths(file):
            arrays["paths"] = np.array(image_paths, str)
        return arrays


def _read_matrix_column(path: Path, file: Any, column: str) -> Array:
    """Return a list `column` of the open Parquet `file` as an N × D array."""
    cells = file.read([column]).column(0).combine_chunks()
    lengths = cells.value_lengths().to_numpy(zero_copy_only=False)
    if len(np.unique(lengths)) != 1 or cells.null_count:
        raise DataError(f'{path}: "{column}" needs a list of the same length in every row.')
    return cells.flatten().to_numpy(zero_copy_only=False).reshape(len(cells), -1)
