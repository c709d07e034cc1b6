"""The reader of a YOLO dataset's `data.yaml`. Its images have no labels, since the classes belong to the boxes."""

from collections.abc import Sequence
from typing import Any

import yaml

from oodscope.cache.store import CacheStore
from oodscope.data.decoding.images import IMAGE_SUFFIXES
from oodscope.data.readers.archives import FilePath, build_file_source
from oodscope.data.readers.directories import remove_excluded
from oodscope.data.readers.file_names import escape_file_name
from oodscope.data.readers.table_labels import format_box_note
from oodscope.data.readers.walk import list_files
from oodscope.data.set_spec import Role
from oodscope.data.source import UNLABELED, Source, SourceContents
from oodscope.data.text import find_existing_file, read_text, resolve_user_path
from oodscope.runtime.errors import DataError

YAML_SUFFIXES = (".yaml", ".yml")
_SPLIT_NAMES = ("train", "val", "test")
# A set takes the first of these splits that the file has. An audit set takes all splits.
_PREFERRED_SPLITS = {"train": ("train",), "id": ("val", "test"), "ood": ("test", "val", "train")}


def read_yolo_source(
    file: FilePath, root: FilePath | None, role: Role, exclude: Sequence[str], store: CacheStore
) -> Source:
    """Return the images of the splits in `file` that suit `role`. `root` replaces the file's own `path` key."""
    document = _parse_document(file)
    split_names = _select_splits(file, document, role)
    base_directory = root or _resolve_base_directory(file, document)
    listed_files: list[FilePath] = []
    for split_name in split_names:
        entries = document[split_name]
        for entry in entries if isinstance(entries, list) else [entries]:
            listed_files += _list_entry_files(file, str(entry), base_directory, store)

    all_images = [path for path in dict.fromkeys(listed_files) if path.suffix.lower() in IMAGE_SUFFIXES]
    common_directory = _find_common_directory(base_directory, all_images)
    images = remove_excluded(all_images, common_directory, exclude)
    image_names = [escape_file_name(path.relative_to(common_directory).as_posix()) for path in images]
    source = build_file_source(images, SourceContents(image_names, [UNLABELED] * len(images), []), store)
    split_list = ", ".join(f'"{name}"' for name in split_names)
    source.notes = [f"{format_box_note('labels/')} The images are those of {split_list} in {file.name}."]
    source.excluded_count = len(all_images) - len(images)
    return source


def _parse_document(file: FilePath) -> dict[str, Any]:
    try:
        document = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise DataError(f"{file} is not the valid YAML of a YOLO dataset: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or not any(map(document.get, _SPLIT_NAMES)):
        raise DataError(f'{file} does not describe a YOLO dataset, which has a key "train", "val" or "test".')
    return document


def _select_splits(file: FilePath, document: dict[str, Any], role: Role) -> list[str]:
    if role == "audit":
        return list(filter(document.get, _SPLIT_NAMES))
    split_name = next(filter(document.get, _PREFERRED_SPLITS[role]), None)
    if split_name is None:
        raise DataError(f'{file} has no "{_PREFERRED_SPLITS[role][0]}" split. Give a directory of images as the path.')
    return [split_name]


def _resolve_base_directory(file: FilePath, document: dict[str, Any]) -> FilePath:
    """Return the directory in the `path` key if it exists. It often refers to the machine that wrote `file`."""
    declared_directory = resolve_user_path(str(document.get("path") or "."), file.parent)
    return declared_directory if declared_directory.is_dir() else file.parent


def _list_entry_files(file: FilePath, entry: str, base_directory: FilePath, store: CacheStore) -> Sequence[FilePath]:
    """Return the files of `entry`, which is a directory or a text file with one path on each line."""
    # Roboflow writes "../train/images" for a directory beside the file.
    for candidate in (entry.removeprefix("../"), entry):
        path = resolve_user_path(candidate, base_directory)
        if path.is_dir():
            return list_files(path, store)
        if path.is_file():
            return _read_path_list(path, base_directory)
    raise DataError(
        f'{file} names "{entry}", which is not in {base_directory}. Set `root` to the dataset\'s directory.'
    )


def _read_path_list(list_file: FilePath, base_directory: FilePath) -> list[FilePath]:
    images = []
    for line_number, line in enumerate(read_text(list_file).split("\n"), start=1):
        if not line.strip():
            continue
        image = find_existing_file(line, list_file.parent) or find_existing_file(line, base_directory)
        if image is None:
            raise DataError(f'{list_file}, line {line_number}: no image "{line.strip()}" in {list_file.parent}.')
        images.append(image)
    return images


def _find_common_directory(base_directory: FilePath, images: Sequence[FilePath]) -> FilePath:
    """Return `base_directory`, or its nearest ancestor that contains all `images`, whose paths may be absolute."""
    for directory in (base_directory, *base_directory.parents):
        if all(image.is_relative_to(directory) for image in images):
            return directory
    raise DataError(f"The images of a YOLO dataset must be on the drive of {base_directory}.")
