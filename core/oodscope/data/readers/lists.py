"""Readers of files that list images: tables of paths and labels, OpenOOD's `path label` lines, and metadata files."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from oodscope.cache.store import CacheStore
from oodscope.data.decoding.images import ALL_IMAGE_SUFFIXES
from oodscope.data.readers import splits
from oodscope.data.readers.archives import FilePath, build_file_source
from oodscope.data.readers.columns import (
    IMAGE_ID_HEADINGS,
    LABEL_HEADINGS,
    PATH_HEADINGS,
    LabelColumnSelector,
    find_columns,
)
from oodscope.data.readers.file_names import METADATA_FILE_NAMES, escape_file_name, has_unknown_file_type
from oodscope.data.readers.table_labels import (
    Columns,
    ImageLabels,
    RowLabels,
    merge_row_labels,
    normalize_labels,
    read_row_labels,
)
from oodscope.data.readers.table_metadata import TableMetadata
from oodscope.data.readers.walk import list_files
from oodscope.data.source import Source, SourceContents, list_classes, to_label_names
from oodscope.data.text import UntypedCells, find_existing_file, normalize_nfc, read_table, read_text
from oodscope.runtime.errors import DataError

_SUFFIX_PATTERN = "|".join(map(re.escape, sorted(ALL_IMAGE_SUFFIXES)))
_LIST_LINE = re.compile(rf"""["']?(?P<path>.+?(?:{_SUFFIX_PATTERN}))["']?(?:[\s,;]+(?P<label>.*))?""", re.IGNORECASE)


@dataclass(frozen=True)
class ImageTable:
    """A parsed table whose rows name images."""

    file: FilePath
    line_numbers: Sequence[int]
    # The scalar columns as label names, in which −1 is empty.
    columns: Columns
    list_columns: Mapping[str, list[list[str]]] = field(default_factory=dict)
    # The scalar columns with their stored values.
    raw_columns: Mapping[str, list[Any]] = field(default_factory=dict)


def read_table_source(
    file: FilePath, root: FilePath, store: CacheStore, selector: LabelColumnSelector, require_single_split: bool
) -> Source:
    """Return the images below `root` that `file` lists, as CSV, JSON lines or COCO JSON."""
    table = _parse_table(file, PATH_HEADINGS + IMAGE_ID_HEADINGS)
    return read_image_table(table, root, store, selector, require_single_split)


def read_image_table(
    table: ImageTable, root: FilePath, store: CacheStore, selector: LabelColumnSelector, require_single_split: bool
) -> Source:
    """Return the images below `root` that `table` lists, labelled by the column that `selector` selects."""
    column_names = list(table.columns)
    if require_single_split:
        for column in find_columns(["split", "set", "subset"], column_names):
            splits.check_column(table.file, table.columns[column])
    path_columns = find_columns(PATH_HEADINGS, column_names)
    if not path_columns:
        path_columns = find_columns(IMAGE_ID_HEADINGS, column_names)[:1]
        if path_columns and len(column_names) == 2 and not table.list_columns:
            (other_column,) = set(column_names) - set(path_columns)
            selector = selector.use_fallback_column(other_column)
    paths, row_labels = _read_paths_and_labels(table, path_columns, selector)
    metadata_columns = _select_metadata_columns(table, path_columns[0], row_labels.annotation_columns)
    return _build_listed_source(
        table.file, root, table.line_numbers, paths, row_labels, metadata_columns, selector, store
    )


@dataclass(frozen=True)
class MetadataFile:
    """A table such as `metadata.csv`, which describes the images of its directory."""

    table: ImageTable
    path_columns: list[str]
    # The image that each row names, relative to the directory.
    listed_names: list[str]

    def read_labels(self, image_names: list[str], selector: LabelColumnSelector) -> ImageLabels:
        """Return the labels that the file gives to `image_names`."""
        _, row_labels = _read_paths_and_labels(self.table, self.path_columns, selector)
        image_labels = merge_row_labels(self.table.file, self.listed_names, row_labels, selector)
        if any(image_labels.labels.values()) and (mismatch := self.describe_mismatch(image_names)):
            raise DataError(mismatch)
        return image_labels

    def read_metadata(self, image_names: list[str], annotation_columns: Sequence[str]) -> dict[str, list[Any]]:
        """Return the values for `image_names` of each column, except the paths and `annotation_columns`."""
        columns = _select_metadata_columns(self.table, self.path_columns[0], annotation_columns)
        return TableMetadata(self.listed_names, columns).select_images(image_names)

    def describe_mismatch(self, image_names: list[str]) -> str | None:
        """Return a sentence if the file has rows, but none for any of `image_names`."""
        if not self.listed_names or not set(self.listed_names).isdisjoint(image_names):
            return None
        return (
            f'{self.table.file} names none of the images: it has "{min(self.listed_names)}", and the directory has '
            f'"{image_names[0]}".'
        )


def find_metadata_file(directory: FilePath) -> FilePath | None:
    """Return the first of the `METADATA_FILE_NAMES` that exists in `directory`, or None."""
    return next((directory / name for name in METADATA_FILE_NAMES if (directory / name).is_file()), None)


def parse_metadata_file(file: FilePath) -> MetadataFile:
    """Parse `file`, which `find_metadata_file` returned."""
    table = _parse_table(file, PATH_HEADINGS)
    path_columns = find_columns(PATH_HEADINGS, list(table.columns))
    paths = _get_paths(table, path_columns)
    listed_names = [PurePosixPath(_normalize_listed_path(path.strip())).as_posix() for path in paths]
    return MetadataFile(table, path_columns, listed_names)


def _select_metadata_columns(
    table: ImageTable, path_column: str, annotation_columns: Sequence[str]
) -> dict[str, list[Any]]:
    omitted_columns = {path_column, *annotation_columns}
    return {name: cells for name, cells in table.raw_columns.items() if name not in omitted_columns}


def _normalize_listed_path(path: str) -> str:
    return normalize_nfc(path).replace("\\", "/")


def _parse_table(file: FilePath, path_headings: Sequence[str]) -> ImageTable:
    if file.suffix.lower() == ".jsonl":
        return _parse_json_lines(file)
    if file.suffix.lower() == ".json":
        return _parse_coco(file)
    table = read_table(file, {"path": path_headings, "label": LABEL_HEADINGS}, required_column="path")
    raw_columns = {heading: UntypedCells(cells) for heading, cells in table.columns_by_heading.items()}
    return ImageTable(file, table.line_numbers, table.columns_by_heading, raw_columns=raw_columns)


def _parse_json_lines(file: FilePath) -> ImageTable:
    record_by_line: dict[int, dict[str, Any]] = {}
    for line_number, line in enumerate(read_text(file).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record_by_line[line_number] = dict(json.loads(line))
        except (ValueError, TypeError) as error:
            raise DataError(f"{file}, line {line_number}: not one JSON object ({error}).") from error
    records = record_by_line.values()
    raw_columns = {}
    list_columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [record.get(name) for record in records]
        if any(isinstance(cell, list | dict) for cell in cells):
            list_columns[name] = [_get_scalar_items(cell) for cell in cells]
        else:
            raw_columns[name] = cells
    columns = {name: to_label_names(cells) for name, cells in raw_columns.items()}
    return ImageTable(file, list(record_by_line), columns, list_columns, raw_columns)


def _get_scalar_items(cell: Any) -> list[str]:
    items = cell if isinstance(cell, list) else [cell]
    return to_label_names(item for item in items if not isinstance(item, list | dict))


def _parse_coco(file: FilePath) -> ImageTable:
    """Parse the image list of a COCO annotation file. Its categories describe objects, and are not read."""
    try:
        images = json.loads(read_text(file))["images"]
        paths = [str(image["file_name"]) for image in images]
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(
            f'{file} is not COCO JSON, which has a list "images" of objects with a "file_name". '
            "Save other lists as CSV or JSON lines."
        ) from error
    return ImageTable(file, range(1, len(paths) + 1), {"file_name": paths}, {"bbox": [[] for _ in paths]})


def _get_paths(table: ImageTable, path_columns: list[str]) -> list[str]:
    if not path_columns:
        column_list = ", ".join(table.columns) or "nothing"
        raise DataError(f'{table.file} needs a "file_name" for each image. It has {column_list}.')
    return table.columns[path_columns[0]]


def _read_paths_and_labels(
    table: ImageTable, path_columns: list[str], selector: LabelColumnSelector
) -> tuple[list[str], RowLabels]:
    """Read the paths from the first of `path_columns`, and the labels from the columns that are not among them."""
    paths = _get_paths(table, path_columns)
    other_columns = {name: cells for name, cells in table.columns.items() if name not in path_columns}
    return paths, read_row_labels(table.file, paths, other_columns, table.list_columns, selector)


def read_list_source(file: FilePath, root: FilePath, store: CacheStore, selector: LabelColumnSelector) -> Source:
    """Return the images below `root` that `file` lists, with a path and an optional label on each line."""
    line_numbers = []
    paths = []
    labels = []
    lines = [line.strip() for line in read_text(file).split("\n")]
    for line_number, line in enumerate(lines, start=1):
        if line.startswith("#") or not line:
            continue
        if match := _LIST_LINE.fullmatch(line):
            line_numbers.append(line_number)
            paths.append(match["path"])
            labels.append((match["label"] or "").strip("\"' ,;"))
        elif paths:  # A line before the first image is a title or a header.
            raise DataError(f'{file}, line {line_number}: "{line[:80]}" is not an image path followed by a label.')
    row_labels = RowLabels([[label] for label in normalize_labels(labels)])
    return _build_listed_source(file, root, line_numbers, paths, row_labels, {}, selector, store)


def _build_listed_source(
    list_file: FilePath,
    root: FilePath,
    line_numbers: Sequence[int],
    paths: list[str],
    row_labels: RowLabels,
    metadata_columns: Mapping[str, list[Any]],
    selector: LabelColumnSelector,
    store: CacheStore,
) -> Source:
    """Return a source with one image for each distinct file in `paths`."""
    files, image_names = _resolve_listed_paths(list_file, root, line_numbers, paths, store)
    normalized_paths = [os.path.normpath(file) for file in files]
    image_labels = merge_row_labels(list_file, normalized_paths, row_labels, selector)
    first_row_by_path: dict[str, int] = {}
    for row, path in enumerate(normalized_paths):
        first_row_by_path.setdefault(path, row)
    rows = first_row_by_path.values()
    labels = [image_labels.labels[path] for path in first_row_by_path]
    contents = SourceContents([image_names[row] for row in rows], labels, list_classes(labels))
    source = build_file_source([files[row] for row in rows], contents, store)
    source.notes = image_labels.notes
    source.listed_metadata = TableMetadata(normalized_paths, metadata_columns).select_images(list(first_row_by_path))
    return source


def _resolve_listed_paths(
    list_file: FilePath, root: FilePath, line_numbers: Sequence[int], paths: list[str], store: CacheStore
) -> tuple[list[FilePath], list[str]]:
    """Return the file and the image name of each of `paths`. If none exists, search `root` for them by name."""

    def format_location(row: int) -> str:
        unit = {".parquet": "row", ".json": "image"}.get(list_file.suffix.lower(), "line")
        return f"{list_file}, {unit} {line_numbers[row]}"

    image_names = [_normalize_listed_path(path) for path in paths]
    files = [find_existing_file(path, root) for path in paths]
    if image_names and not any(files) and root.is_dir():
        matches_by_row = _match_partial_names(image_names, root, store)
        for row, matches in enumerate(matches_by_row):
            if len(matches) > 1:
                first_name, second_name = (match.relative_to(root).as_posix() for match in matches[:2])
                raise DataError(
                    f'{format_location(row)}: "{paths[row]}" could be {first_name} or {second_name}. '
                    "Set `root` to the directory of its images, or list their full paths."
                )
        files = [matches[0] if matches else None for matches in matches_by_row]
        image_names = [escape_file_name(file.relative_to(root).as_posix()) for file in files if file]
    missing_rows = [row for row, file in enumerate(files) if not file]
    if missing_rows:
        raise DataError(
            f'{format_location(missing_rows[0])}: no image "{paths[missing_rows[0]]}" in {root} ({len(missing_rows)} '
            f"of {len(paths)} are missing). Correct the list, or set `root` to the base directory of its paths."
        )
    return [file for file in files if file], image_names


def _match_partial_names(names: list[str], root: FilePath, store: CacheStore) -> list[list[FilePath]]:
    """Return the images below `root` that match each of `names`, which may omit the suffix, the directory or both."""
    files_by_name = defaultdict(list)
    for file in list_files(root, store):
        if file.suffix.lower() in ALL_IMAGE_SUFFIXES or (not file.suffix and has_unknown_file_type(file)):
            relative_stem = file.relative_to(root).with_suffix("").as_posix()
            for name in {file.name, file.stem, relative_stem}:
                files_by_name[normalize_nfc(name)].append(file)
    return [files_by_name[name] for name in names]
