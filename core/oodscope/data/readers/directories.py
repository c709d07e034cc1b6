"""The reader of image directories, either flat or with one subdirectory per class."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from oodscope.cache.store import CacheStore
from oodscope.data.decoding.images import IMAGE_SUFFIXES, get_non_image_reason
from oodscope.data.readers import lists
from oodscope.data.readers.archives import ArchiveMember, FilePath, build_file_source, is_archive
from oodscope.data.readers.columns import LabelColumnSelector, have_same_partition
from oodscope.data.readers.file_names import (
    IMAGE_DIRECTORY_NAMES,
    TINY_IMAGENET_LABEL_FILE_NAME,
    VIDEO_SKIP_REASON,
    VIDEO_SUFFIXES,
    compile_exclude_patterns,
    escape_file_name,
    has_unknown_file_type,
)
from oodscope.data.readers.masks import find_masks
from oodscope.data.readers.table_labels import ImageLabels, format_box_note
from oodscope.data.readers.walk import list_files
from oodscope.data.source import UNLABELED, Source, SourceContents, list_classes
from oodscope.data.text import read_text
from oodscope.runtime.errors import ConfigError, DataError, OodscopeError


def read_directory(directory: Path, store: CacheStore) -> Source:
    """Read every image below `directory`, with the default options of `read_files`."""
    return read_files(list_files(directory, store), directory, store)


def read_files(
    files: Sequence[FilePath],
    root: FilePath,
    store: CacheStore,
    selector: LabelColumnSelector | None = None,
    keep_masks: bool = False,
    excluded_count: int = 0,
) -> Source:
    """Read the images among `files`, with names relative to `root`, and labels from its subdirectories or metadata.

    `excluded_count` is the number of files below `root` that the set's `exclude` patterns removed from `files`.
    """
    non_image_reasons = _inspect_unknown_files(files)
    # Images that are recognised only by their header come last, so that the others keep their ImageFolder indices.
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    images += [path for path, reason in non_image_reasons.items() if not reason]
    masks = set() if keep_masks else find_masks(images, root)
    images = [path for path in images if path not in masks]
    image_names = [_get_relative_name(path, root) for path in images]
    notes = [*_describe_masks(masks, root), *_describe_box_annotations(files, root)]

    labels = _get_directory_labels(image_names, skip_container=bool(masks or excluded_count))
    classes = sorted(set(labels) - {UNLABELED})
    metadata: Mapping[str, list[Any]] = {}
    metadata_file = lists.find_metadata_file(root)
    tiny_imagenet_file = root / TINY_IMAGENET_LABEL_FILE_NAME
    if tiny_imagenet_file.is_file():
        labels = _read_tiny_imagenet_labels(tiny_imagenet_file, images)
        classes = sorted(set(labels) - {UNLABELED})
    elif image_names and metadata_file:
        annotations = _read_annotations(metadata_file, image_names, labels, selector or LabelColumnSelector())
        notes += annotations.notes
        metadata = annotations.metadata
        if any(annotations.image_labels.labels.values()):
            labels = [annotations.image_labels.labels.get(name, UNLABELED) for name in image_names]
            classes = list_classes(labels)

    skipped_files = [(_get_relative_name(path, root), reason) for path, reason in non_image_reasons.items() if reason]
    source = build_file_source(images, SourceContents(image_names, labels, classes), store, skipped_files)
    source.notes = notes
    source.listed_metadata = metadata
    source.metadata_file = metadata_file if isinstance(metadata_file, Path) else None
    source.excluded_count = excluded_count
    return source


def remove_excluded(files: Sequence[FilePath], root: FilePath, patterns: Sequence[str]) -> Sequence[FilePath]:
    """Return the `files` whose path relative to `root` matches none of `patterns`."""
    if not patterns:
        return files
    exclude_pattern = compile_exclude_patterns(patterns)
    return [file for file in files if not exclude_pattern.match(_get_relative_name(file, root))]


def _get_relative_name(file: FilePath, root: FilePath) -> str:
    prefix_length = len(root.as_posix().rstrip("/")) + 1
    return escape_file_name(file.as_posix()[prefix_length:])


def _get_directory_labels(names: list[str], skip_container: bool) -> list[str]:
    """Return each name's first directory. With `skip_container`, skip a shared parent such as `images/`."""
    top_directories = {name.partition("/")[0].lower() for name in names}
    if skip_container and len(top_directories) == 1 and top_directories <= IMAGE_DIRECTORY_NAMES:
        names = [name.partition("/")[2] for name in names]
    return [name.partition("/")[0] if "/" in name else UNLABELED for name in names]


def _describe_masks(masks: set[FilePath], root: FilePath) -> list[str]:
    if not masks:
        return []
    example = min(_get_relative_name(mask, root) for mask in masks)
    return [f"Segmentation masks are left out: {len(masks):,}, such as {example}. keep_masks = true reads them."]


def _describe_box_annotations(files: Sequence[FilePath], root: FilePath) -> list[str]:
    """Return a note if `files` include YOLO or COCO annotations, or a Roboflow table of boxes."""
    for file in files:
        is_yolo = file.suffix == ".txt" and "labels" in file.parts[len(root.parts) : -1]
        is_coco = file.suffix == ".json" and any(word in file.name for word in ("coco", "instances", "annotations"))
        if is_yolo or is_coco or file.name == "_annotations.csv":
            return [format_box_note("labels/" if is_yolo else escape_file_name(file.name))]
    return []


def _read_tiny_imagenet_labels(file: FilePath, images: Sequence[FilePath]) -> list[str]:
    """Return the label of each of `images` from `file`, whose lines start with a file name and a class."""
    rows = [line.split() for line in read_text(file).split("\n")]
    label_by_file_name = {cells[0]: cells[1] for cells in rows if len(cells) > 1}
    return [label_by_file_name.get(image.name, UNLABELED) for image in images]


class _Annotations(NamedTuple):
    """What a directory's metadata file says about its images."""

    image_labels: ImageLabels
    metadata: Mapping[str, list[Any]]
    notes: Sequence[str]


def _read_annotations(
    file: FilePath, image_names: list[str], directory_labels: list[str], selector: LabelColumnSelector
) -> _Annotations:
    """Read the metadata `file`. Its errors are raised if the labels depend on it, and otherwise become a note."""
    has_class_directories = len(set(directory_labels) - {UNLABELED}) > 1
    is_detected = selector.configured_column is None
    metadata_file = None
    image_labels = ImageLabels({})
    try:
        metadata_file = lists.parse_metadata_file(file)
        if selector.configured_column != "":
            allows_inference = not (is_detected and has_class_directories)
            image_labels = metadata_file.read_labels(image_names, replace(selector, allows_inference=allows_inference))
    except OodscopeError as error:
        if selector.configured_column:
            raise
        if is_detected and selector.is_required and not has_class_directories:
            raise DataError(f'{error} To use no labels from that file, give the set labels = "".') from error
        if metadata_file is None:
            return _Annotations(image_labels, {}, [f"{file.name} is not used. {error}"])

    metadata = metadata_file.read_metadata(image_names, image_labels.annotation_columns)
    if is_detected and has_class_directories:
        file_labels = [image_labels.labels.get(name, UNLABELED) for name in image_names]
        if selector.is_required and any(file_labels) and not have_same_partition(directory_labels, file_labels):
            raise ConfigError(
                f"The directories in {file.parent} and its metadata give different classes. Name the column, as in "
                '{ path = "...", labels = "label" }, or use the directories with labels = "".'
            )
        image_labels = ImageLabels({})
    mismatch = metadata_file.describe_mismatch(image_names) if metadata else None
    return _Annotations(image_labels, metadata, [mismatch] if mismatch else image_labels.notes)


def _inspect_unknown_files(files: Iterable[FilePath]) -> dict[FilePath, str | None]:
    """Map each of `files` whose name does not identify its type to why it is not an image, or to None if it is one."""
    reasons: dict[FilePath, str | None] = {}
    for path in filter(has_unknown_file_type, files):
        if is_archive(path):
            reasons[path] = "an archive, which is read only where a set's path names it"
        elif path.suffix.lower() in VIDEO_SUFFIXES:
            reasons[path] = VIDEO_SKIP_REASON
        elif isinstance(path, ArchiveMember):
            reasons[path] = path.metadata.non_image_reason
        elif path.is_file():
            reasons[path] = get_non_image_reason(path)
        elif path.is_symlink() and not path.exists():
            raise DataError(f"{path} links to {path.readlink()}, which is absent. Mount it, or remove the link.")
    return reasons
