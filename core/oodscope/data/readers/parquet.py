"""The reader of Parquet shards in the layout of the Hugging Face Hub. `file` is always an open `ParquetFile`."""

import io
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, override

import numpy as np
from cachetools import LRUCache, cached

from oodscope.cache.keys import hash_bytes
from oodscope.cache.rows import DIGEST_DTYPE
from oodscope.cache.store import CacheStore
from oodscope.data.decoding.errors import UnreadableImageError
from oodscope.data.decoding.images import OpenedImage, open_image
from oodscope.data.readers.columns import (
    LABEL_HEADINGS,
    PATH_HEADINGS,
    LabelColumnSelector,
    find_columns,
    list_redundant_label_columns,
)
from oodscope.data.readers.table_labels import ImageLabels, RowLabels, merge_row_labels
from oodscope.data.source import (
    UNLABELED,
    MetadataColumns,
    Source,
    SourceContents,
    list_classes,
    read_file_bytes,
    to_label_names,
)
from oodscope.data.text import find_existing_file, normalize_heading, resolve_user_path
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property

if TYPE_CHECKING:
    import pandas as pd

# A column chunk with fewer bytes per row than this may have empty cells.
_MIN_ENCODED_IMAGE_BYTES = 64
_ROW_GROUP_CACHE_BYTES = 2**30


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Open `path` as a `ParquetFile`, converting Arrow and I/O errors in the block to `DataError`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} is not a complete Parquet file: {error}") from error


def find_image_column(file: Any) -> str | None:
    """Return the first column of `file` that is binary or a Hub image struct ({bytes, path}), or None."""
    import pyarrow as pa

    for field in file.schema_arrow:
        struct_fields = field.type.names if pa.types.is_struct(field.type) else []
        is_image_struct = "bytes" in struct_fields or struct_fields == ["path"]
        if is_image_struct or field.type in (pa.binary(), pa.large_binary()):
            return str(field.name)
    return None


def has_images(path: Path) -> bool:
    """Return whether `path` is a Parquet file with an image column."""
    if path.suffix.lower() != ".parquet" or not path.is_file():
        return False
    with open_parquet(path) as file:
        return find_image_column(file) is not None


def _find_scalar_columns(file: Any) -> list[str]:
    image_column = find_image_column(file)
    return [field.name for field in file.schema_arrow if not field.type.num_fields and field.name != image_column]


def find_list_columns(file: Any) -> list[str]:
    """Return the columns of `file` whose cells are lists."""
    return [field.name for field in file.schema_arrow if hasattr(field.type, "value_field")]


def _read_column(file: Any, column: str) -> list[Any]:
    return file.read([column])[column].to_pylist()


def read_as_text(file: Any) -> dict[str, list[str]]:
    """Return the scalar columns of `file` as strings, with class indices replaced by class names."""
    return {column: read_labels(file, column)[0] for column in _find_scalar_columns(file)}


def read_raw_columns(file: Any) -> dict[str, list[Any]]:
    """Return the scalar columns of `file` with their stored types, and with class indices replaced by class names."""
    class_names_by_column = _read_class_names(file)
    return {
        column: read_labels(file, column)[0] if column in class_names_by_column else _read_column(file, column)
        for column in _find_scalar_columns(file)
    }


def read_metadata_table(file: Any, label_column: str | None) -> pd.DataFrame:
    """Return the scalar columns of `file`, except those of its paths and `label_column`, with their stored types."""
    import pandas as pd

    scalar_columns = _find_scalar_columns(file)
    omitted_columns = find_columns(PATH_HEADINGS, scalar_columns)[:1] + list_redundant_label_columns(label_column)
    columns = [column for column in scalar_columns if column not in omitted_columns]
    table = file.read(columns).to_pandas(ignore_metadata=True, integer_object_nulls=True)
    for column in _read_class_names(file).keys() & columns:
        table[column] = read_labels(file, column)[0]
    return table.reindex(pd.RangeIndex(file.metadata.num_rows))


def read_paths(file: Any) -> list[str | None] | None:
    """Return the scalar column of image paths in `file`, or None if there is none."""
    columns = find_columns(PATH_HEADINGS, _find_scalar_columns(file))
    return file.read(columns[:1]).column(0).to_pylist() if columns else None


def _read_class_names(file: Any) -> dict[str, list[str]]:
    """Return the class names that the Hub's metadata declares for each `ClassLabel` column."""
    schema_metadata = file.schema_arrow.metadata or {}
    hub_metadata = json.loads(schema_metadata.get(b"huggingface", "{}"))
    class_names_by_column = {}
    for column, feature in hub_metadata.get("info", {}).get("features", {}).items():
        # A list column declares its classes one level down: as [feature], or as {"feature": feature}.
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)
            if "names" in feature:
                class_names_by_column[column] = feature["names"]
    return class_names_by_column


def read_label_lists(file: Any, selector: LabelColumnSelector) -> dict[str, list[list[str]]]:
    """Return the column of label lists under its name, or an empty dict if the labels are in no list column."""
    column = selector.find_list_column(_find_scalar_columns(file), find_list_columns(file))
    if column is None:
        return {}
    class_names = _read_class_names(file).get(column, [])
    return {column: [to_label_names(cell or [], class_names) for cell in _read_column(file, column)]}


def find_label_column(path: Path, file: Any, selector: LabelColumnSelector) -> str | None:
    """Return the label column of `file`. Without a configured or standard heading, `ClassLabel` columns come first."""
    columns = [name for name in _find_scalar_columns(file) if normalize_heading(name) not in PATH_HEADINGS]
    class_label_columns = [name for name in columns if name in _read_class_names(file)]
    if class_label_columns and selector.configured_column is None and not find_columns(LABEL_HEADINGS, columns):
        if len(class_label_columns) == 1:
            return class_label_columns[0]
        columns = class_label_columns
    return selector.select_column(path, columns, lambda name: _read_column(file, name))


def read_labels(file: Any, column: str | None) -> tuple[list[str], list[str]]:
    """Return each row's label in `column`, and the class names that the Hub's metadata declares for it."""
    if column is None or column not in file.schema_arrow.names:
        return [UNLABELED] * file.metadata.num_rows, []
    class_names = _read_class_names(file).get(column, [])
    return to_label_names(_read_column(file, column), class_names), class_names


def _get_image_field(cells: Any, field_name: str) -> Any:
    """Return the "bytes" or "path" of each of the image `cells`, or nulls. A binary column has only "bytes"."""
    import pyarrow as pa

    if not cells.type.num_fields:
        return cells if field_name == "bytes" else pa.nulls(len(cells))
    field_index = cells.type.get_field_index(field_name)
    return cells.flatten()[field_index] if field_index >= 0 else pa.nulls(len(cells))


def _read_image_bytes(file: Any, group_index: int) -> Any:
    """Return the Arrow array of encoded images in the row group at `group_index`."""
    table = file.read_row_group(group_index, [find_image_column(file)])
    return _get_image_field(table.column(0), "bytes")


def _read_image_paths(file: Any) -> list[str | None]:
    """Return each image's path, from the image struct or else from a column of paths."""
    table = file.read([f"{find_image_column(file)}.path"])
    struct_paths: list[str | None] = [None] * file.metadata.num_rows
    if table.num_columns:
        struct_paths = _get_image_field(table.column(0), "path").to_pylist()
    if any(struct_paths):
        return struct_paths
    return read_paths(file) or struct_paths


def _may_have_empty_cells(group_metadata: Any, image_column: str | None) -> bool:
    """Return whether a row group may have rows without image bytes, using its statistics instead of its data."""
    for column_index in range(group_metadata.num_columns):
        chunk = group_metadata.column(column_index)
        if chunk.path_in_schema in (image_column, f"{image_column}.bytes"):
            has_nulls = chunk.statistics is not None and bool(chunk.statistics.null_count)
            min_byte_count = _MIN_ENCODED_IMAGE_BYTES * (group_metadata.num_rows + 1)
            return has_nulls or chunk.total_uncompressed_size < min_byte_count
    return True


def _find_rows_without_bytes(file: Any) -> list[int]:
    image_column = find_image_column(file)
    rows = []
    first_row = 0
    for group_index in range(file.num_row_groups):
        group_metadata = file.metadata.row_group(group_index)
        if _may_have_empty_cells(group_metadata, image_column):
            cells = _read_image_bytes(file, group_index)
            rows += [row for row, cell in enumerate(cells, start=first_row) if not cell.as_py()]
        first_row += group_metadata.num_rows
    return rows


def _find_linked_files(shards: Sequence[Path], root: Path | None) -> dict[int, Path]:
    """Return the image file of each row of `shards` that has a path and no bytes."""
    file_by_row = {}
    first_row = 0
    for shard in shards:
        with open_parquet(shard) as file:
            rows = _find_rows_without_bytes(file)
            image_paths = _read_image_paths(file) if rows else []
            row_count = file.metadata.num_rows
        for row in rows:
            if image_path := image_paths[row]:
                file_by_row[first_row + row] = _resolve_linked_path(image_path, shard, root)
        first_row += row_count
    return file_by_row


def _resolve_linked_path(image_path: str, shard: Path, root: Path | None) -> Path:
    """Resolve `image_path` against `root`, or else the directory of `shard` or, as on the Hub, its parent."""
    base_directory = root or shard.parent
    return (
        find_existing_file(image_path, base_directory)
        or find_existing_file(image_path, root or shard.parent.parent)
        or resolve_user_path(image_path, base_directory)
    )


def _merge_label_lists(shards: Sequence[Path], selector: LabelColumnSelector) -> ImageLabels:
    """Return each row's label, in row order, if `shards` store their labels as lists."""
    label_lists: list[list[str]] = []
    for shard in shards:
        with open_parquet(shard) as file:
            for shard_label_lists in read_label_lists(file, selector).values():
                label_lists += shard_label_lists
    row_names = [str(row) for row in range(len(label_lists))]
    return merge_row_labels(shards[0], row_names, RowLabels(label_lists, is_multi_label_format=True), selector)


def _get_cache_cost(cells: Any) -> int:
    # Without the cap, a row group larger than the cache would be read again for every image.
    return min(cells.nbytes, _ROW_GROUP_CACHE_BYTES // 2)


@cached(LRUCache(_ROW_GROUP_CACHE_BYTES, getsizeof=_get_cache_cost), condition=threading.Condition())
def _load_row_group(path: Path, content_digest: bytes, group_index: int) -> Any:
    """Return the encoded images of one row group. `content_digest` invalidates the cache when the file changes."""
    with open_parquet(path) as file:
        return _read_image_bytes(file, group_index)


class _RowGroup(NamedTuple):
    shard_index: int
    group_index: int
    row_count: int


class ParquetSource(Source):
    """A source of Parquet `shards`. Its `files` are the shards, then the image files of rows that have only a path."""

    def __init__(
        self, shards: Sequence[Path], store: CacheStore, selector: LabelColumnSelector, root: Path | None
    ) -> None:
        linked_files = _find_linked_files(shards, root)
        super().__init__([*shards, *linked_files.values()], store)
        self._shards = shards
        self._selector = selector
        self._file_index_by_linked_row = {row: index for index, row in enumerate(linked_files, start=len(shards))}
        self._list_labels = _merge_label_lists(shards, selector)
        self.notes = self._list_labels.notes

    @override
    def get_naming_parameters(self) -> Any:
        return [super().get_naming_parameters(), asdict(self._selector)]

    def _find_label_column(self) -> str | None:
        if self._list_labels.labels:
            return None
        with open_parquet(self._shards[0]) as file:
            return find_label_column(self._shards[0], file, self._selector)

    @override
    def read_metadata(self) -> MetadataColumns:
        from oodscope.data.metadata import build_metadata_frame, concatenate_metadata  # imports pandas

        shards = [self.get_verified_path(shard_index) for shard_index in range(len(self._shards))]
        label_column = self._find_label_column()
        frames = []
        for shard in shards:
            with open_parquet(shard) as file:
                table = read_metadata_table(file, label_column)
            frames.append(build_metadata_frame(dict(table), len(table)))
        return dict(concatenate_metadata(frames))

    @override
    def read_contents(self) -> SourceContents:
        label_column = self._find_label_column()
        image_names: list[str] = []
        labels: list[str] = []
        class_names: Sequence[str] = []
        for shard in self._shards:
            with open_parquet(shard) as file:
                image_names += [path or f"{shard.name}#{row}" for row, path in enumerate(_read_image_paths(file))]
                shard_labels, class_names = read_labels(file, label_column)
                labels += shard_labels
        labels = list(self._list_labels.labels.values()) or labels
        return SourceContents(image_names, labels, class_names or list_classes(labels))

    @locked_cached_property
    def _row_groups(self) -> list[_RowGroup]:
        groups = []
        for shard_index, shard in enumerate(self._shards):
            with open_parquet(shard) as file:
                for group_index in range(file.num_row_groups):
                    groups.append(_RowGroup(shard_index, group_index, file.metadata.row_group(group_index).num_rows))
        return groups

    @locked_cached_property
    def _group_start_rows(self) -> Array:
        return np.cumsum([0, *(group.row_count for group in self._row_groups)])

    def _locate_row(self, row: int) -> tuple[_RowGroup, int]:
        """Return the row group that contains `row`, and the row's index in that group."""
        index = int(np.searchsorted(self._group_start_rows, row, side="right")) - 1
        return self._row_groups[index], row - self._group_start_rows[index]

    def _load_cells(self, group: _RowGroup) -> Any:
        path = self.get_verified_path(group.shard_index)
        return _load_row_group(path, self.file_digests[group.shard_index], group.group_index)

    @override
    def compute_digests(self) -> Array:
        cell_digests = []
        for group in self._row_groups:
            cell_digests += [hash_bytes(cell or b"") for cell in self._load_cells(group).to_pylist()]
        digests = np.array(cell_digests, DIGEST_DTYPE)
        linked_rows = list(self._file_index_by_linked_row)
        digests[linked_rows] = self.file_digests[len(self._shards) :]
        return digests

    @override
    def get_path(self, row: int) -> Path:
        group, _ = self._locate_row(row)
        return self.files[self._file_index_by_linked_row.get(row, group.shard_index)]

    @override
    def read_original_bytes(self, row: int) -> bytes:
        if row in self._file_index_by_linked_row:
            path = self.get_verified_path(self._file_index_by_linked_row[row])
            if not path.is_file():
                raise UnreadableImageError("a path with no bytes, and no file there: set `root` to its base directory")
            return read_file_bytes(path)
        group, group_row = self._locate_row(row)
        return self._load_cells(group)[group_row].as_py() or b""

    @override
    def open(self, row: int) -> OpenedImage:
        return open_image(io.BytesIO(self.read_original_bytes(row)))
