"""Resolution of a set's path, and dispatch to the reader for its format."""

import glob
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from oodscope.cache.store import CacheStore
from oodscope.data.decoding.images import is_image_file
from oodscope.data.readers import builtin_datasets, directories, lists, parquet, splits, webdataset, yolo
from oodscope.data.readers.archives import Archive, ArchiveMember, FilePath, find_enclosing_archive, is_archive
from oodscope.data.readers.array_files import read_array_shapes, read_npy
from oodscope.data.readers.arrays import ArrayFileSource
from oodscope.data.readers.columns import IMAGE_ID_HEADINGS, PATH_HEADINGS, LabelColumnSelector, find_columns
from oodscope.data.readers.file_names import VIDEO_SKIP_REASON, VIDEO_SUFFIXES, is_system_file
from oodscope.data.readers.outputs_file import TORCH_SUFFIXES, OutputsFile, find_feature_array_name, is_matrix_shape
from oodscope.data.readers.walk import list_files
from oodscope.data.set_spec import Role, SetSpec
from oodscope.data.source import Source
from oodscope.data.text import resolve_user_path
from oodscope.runtime.errors import DataError

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
_LIST_SUFFIXES = (".txt", ".lst")


def expand_path_pattern(pattern: str, base_directory: Path) -> list[Path]:
    """Return the path that `pattern` names in `base_directory`, the archive that it is in, or else its glob matches.

    Only `*` and `?` are wildcards; brackets are literal. `DataError` is raised if nothing matches.
    """
    path = resolve_user_path(pattern, base_directory)
    if path.exists():
        return [path]
    if archive_path := find_enclosing_archive(path):
        return [archive_path]
    escaped_pattern = str(resolve_user_path(pattern, Path())).replace("[", "[[]")
    matching_names = glob.glob(escaped_pattern, root_dir=base_directory, recursive=True)  # noqa: PTH207
    if not matching_names:
        hint = "" if base_directory == Path.cwd() else " Paths are relative to the study file's directory."
        raise DataError(f"{path} does not exist.{hint}")
    return sorted(base_directory / name for name in matching_names)


def is_missing_path(pattern: str, base_directory: Path) -> bool:
    """Return whether the path `pattern` of a set names neither a built-in dataset nor anything on disk."""
    if builtin_datasets.is_builtin_dataset(pattern):
        return False
    try:
        expand_path_pattern(pattern, base_directory)
    except DataError:
        return True
    return False


def open_source(spec: SetSpec, base_directory: Path, store: CacheStore, role: Role = "train") -> Source:
    """Return the reader for `spec`, whose paths are relative to `base_directory`.

    `role` decides the validation: only an audit set may span several splits of a dataset, and ambiguous labels are an
    error only in `train` and `id`.
    """
    root = resolve_user_path(spec.root, base_directory) if spec.root else None
    if builtin_datasets.is_builtin_dataset(spec.path):
        download_directory = root or base_directory / os.environ.get("OODSCOPE_DATA", "datasets")
        return builtin_datasets.read_builtin_dataset(spec.path, download_directory, store)

    paths = _resolve_set_paths(spec.path, base_directory, store)
    selector = LabelColumnSelector(spec.labels, is_required=role in ("train", "id"))
    require_single_split = role != "audit"
    first_path = paths[0]
    suffix = first_path.suffix.lower()

    if shards := _find_webdataset_shards(paths, store):
        shard_root = Path(os.path.commonpath(shard.path.parent for shard in shards))
        if require_single_split:
            splits.check_shards(shard_root, [shard.path for shard in shards], is_single_directory=False)
        return webdataset.read_shards(shards, shard_root, store, spec.labels != "", spec.keep_masks)

    if len(paths) == 1 and first_path.is_file() and suffix in _TABLE_SUFFIXES + _LIST_SUFFIXES:
        image_root = _open_directory(root, store) if root else first_path.parent
        if suffix in _LIST_SUFFIXES:
            return lists.read_list_source(first_path, image_root, store, selector)
        return lists.read_table_source(first_path, image_root, store, selector, require_single_split)

    if len(paths) == 1 and first_path.is_file() and suffix in yolo.YAML_SUFFIXES:
        dataset_root = _open_directory(root, store) if root else None
        return yolo.read_yolo_source(first_path, dataset_root, role, spec.exclude, store)

    disk_paths = [path for path in paths if isinstance(path, Path)]
    if not disk_paths or any(path.is_dir() or is_image_file(path) or parquet.has_images(path) for path in disk_paths):
        return _open_images_or_shards(paths, spec, root, store, selector, require_single_split)

    if suffix in VIDEO_SUFFIXES:
        raise DataError(f"{first_path} is {VIDEO_SKIP_REASON}.")
    if len(paths) > 1:
        raise DataError(f'"{spec.path}" matches {len(paths)} files, but only images and shards can span several.')

    file = disk_paths[0]
    if suffix == ".parquet" and not resolve_user_path(spec.labels or "", base_directory).is_file():
        image_root = _open_directory(root, store) if root else file.parent
        return _open_parquet_table(file, image_root, store, selector, require_single_split)
    label_files = expand_path_pattern(spec.labels, base_directory)[:1] if spec.labels else []
    return _open_array_file(file, label_files, store)


def _resolve_set_paths(pattern: str, base_directory: Path, store: CacheStore) -> Sequence[FilePath]:
    """Return the paths that `pattern` matches, on disk or inside a single archive."""
    paths = expand_path_pattern(pattern, base_directory)
    if len(paths) > 1 or not find_enclosing_archive(paths[0]):
        return paths
    archive_path = paths[0]
    full_path = resolve_user_path(pattern, base_directory)
    member_pattern = full_path.relative_to(archive_path).as_posix() if full_path.is_relative_to(archive_path) else "."
    return Archive(archive_path, store).find_matches(member_pattern)


def _find_webdataset_shards(paths: Sequence[FilePath], store: CacheStore) -> list[Archive]:
    """Return the archives that `paths` name, if they are several tars, or one entire archive with `.cls` files."""
    if len(paths) == 1:
        (path,) = paths
        if not isinstance(path, ArchiveMember) or path != path.archive.content_root:
            return []
        return [path.archive] if webdataset.has_label_files(path.archive) else []
    tars = [path for path in paths if isinstance(path, Path) and is_archive(path) and path.suffix.lower() != ".zip"]
    return [Archive(path, store) for path in tars] if len(tars) == len(paths) else []


def _open_directory(path: Path, store: CacheStore) -> FilePath:
    """Return `path` as an `ArchiveMember` if it is inside an archive, and otherwise unchanged."""
    archive_path = find_enclosing_archive(path)
    if archive_path is None:
        return path
    return Archive(archive_path, store).root / path.relative_to(archive_path)


def _list_files_with_root(paths: Sequence[FilePath], store: CacheStore) -> tuple[Sequence[FilePath], FilePath]:
    """Return the distinct files at and below `paths`, and the directory that their names are relative to."""
    first_path = paths[0]
    if len(paths) == 1 and first_path.is_dir():
        return list_files(first_path, store), first_path
    path_module = posixpath if isinstance(first_path, ArchiveMember) else os.path
    root = first_path.with_segments(path_module.commonpath([path.parent for path in paths]))
    files: list[FilePath] = []
    for path in paths:
        files += list_files(path, store) if path.is_dir() else [path]
    root_depth = len(root.parts)
    return [file for file in dict.fromkeys(files) if not any(map(is_system_file, file.parts[root_depth:]))], root


def _open_images_or_shards(
    paths: Sequence[FilePath],
    spec: SetSpec,
    linked_image_root: Path | None,
    store: CacheStore,
    selector: LabelColumnSelector,
    require_single_split: bool,
) -> Source:
    """Read the image files or Parquet shards at and below `paths`. Paths in shards start at `linked_image_root`."""
    files, root = _list_files_with_root(paths, store)
    included_files = directories.remove_excluded(files, root, spec.exclude)
    excluded_count = len(files) - len(included_files)
    shards = sorted(file for file in included_files if isinstance(file, Path) and parquet.has_images(file))
    file_source = directories.read_files(included_files, root, store, selector, spec.keep_masks, excluded_count)
    if require_single_split:
        splits.check_shards(root, shards, is_single_directory=list(paths) == [root])
        splits.check_directories(root, file_source.read_contents().image_names)
    if not shards:
        return file_source

    parquet_source = parquet.ParquetSource(shards, store, selector, linked_image_root)
    if unlinked_images := set(file_source.files) - set(parquet_source.files):
        example_name = min(unlinked_images).relative_to(root).as_posix()
        shard_pattern = shards[0].with_name("*.parquet").relative_to(root).as_posix()
        raise DataError(
            f"{root} holds both image files, such as {example_name}, and Parquet shards of images. "
            f'Select one format, as with a path that ends in "/{shard_pattern}".'
        )
    shard_names = {shard.name for shard in shards}
    parquet_source.skipped_files = [
        (name, reason) for name, reason in file_source.skipped_files if Path(name).name not in shard_names
    ]
    parquet_source.excluded_count = excluded_count
    return parquet_source


def _open_parquet_table(
    path: Path, root: FilePath, store: CacheStore, selector: LabelColumnSelector, require_single_split: bool
) -> Source:
    """Read a Parquet file that has no image column, as features or else as a list of paths below `root`."""
    with parquet.open_parquet(path) as file:
        label_lists = parquet.read_label_lists(file, selector)
        has_features = any(name not in label_lists for name in parquet.find_list_columns(file))
        if has_features or not find_columns(PATH_HEADINGS + IMAGE_ID_HEADINGS, file.schema_arrow.names):
            return OutputsFile([path], store, selector)
        row_numbers = range(file.metadata.num_rows)
        raw_columns = parquet.read_raw_columns(file)
        table = lists.ImageTable(path, row_numbers, parquet.read_as_text(file), label_lists, raw_columns)
    return lists.read_image_table(table, root, store, selector, require_single_split)


def _open_array_file(path: Path, label_files: list[Path], store: CacheStore) -> Source:
    """Read `path` as features or as an array of images. `label_files` has at most one file."""
    if _contains_features(path):
        return OutputsFile([path, *label_files], store)
    if path.suffix.lower() in (".npy", ".npz"):
        return ArrayFileSource([path, *label_files], store)
    if "idx" in path.name.lower() or "ubyte" in path.name.lower():
        default_label_file = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        if not label_files and default_label_file != path and default_label_file.exists():
            label_files = [default_label_file]
        return ArrayFileSource([path, *label_files], store)
    raise DataError(
        f"{path} is in no format that oodscope reads. Give an image directory, zip or tar, Parquet, IDX, a CSV or list "
        "of paths, .npy, .npz, .pt or safetensors."
    )


def _contains_features(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return find_feature_array_name(read_array_shapes(path)) is not None
    if suffix == ".npy":
        return is_matrix_shape(read_npy(path).shape)
    return suffix in (".safetensors", ".parquet", *TORCH_SUFFIXES)
