"""Validation that a set is one split of a dataset, so that `train/` and `test/` are not read as classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath, PurePosixPath

from oodscope.runtime.errors import DataError

_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z])", re.IGNORECASE
)


def _build_split_error(path: PurePath, split_names: Iterable[str], remedy: str) -> DataError:
    return DataError(f"{path} is divided into splits: {', '.join(sorted(split_names))}. {remedy}")


def _mask_split_names(text: str) -> str:
    return _SPLIT_NAME.sub("*", text)


def differ_only_in_split(first_path: str, second_path: str) -> bool:
    """Return whether two paths name splits of one dataset, as "tile/train" and "tile/test" do."""
    return PurePosixPath(_mask_split_names(first_path)) == PurePosixPath(_mask_split_names(second_path))


def check_directories(root: PurePath, image_names: Iterable[str]) -> None:
    """Raise if `image_names`, relative to `root`, span several splits, or all lie below one such as `train/`.

    Splits are sibling directories that differ only in a split name, so "bullet_train" and "test_tube" are classes.
    """
    directory_names = {name.rpartition("/")[0] for name in image_names}
    directories = set(map(PurePosixPath, directory_names))
    sibling_groups = defaultdict(set)
    for directory in directories.union(*(directory.parents for directory in directories)):
        if _SPLIT_NAME.search(directory.name):
            sibling_groups[directory.parent, _mask_split_names(directory.name)].add(directory.as_posix())
    for (parent, _), split_paths in sorted(sibling_groups.items()):
        if len(split_paths) > 1:
            example_pattern = "*/" * len(parent.parts) + PurePosixPath(min(split_paths)).name
            raise _build_split_error(root, split_paths, f'Name one, by ending the path in "/{example_pattern}".')
    top_names = {directory.parts[0] for directory in directories if directory.parts}
    if len(top_names) == 1 and len(directories) > 1:
        (top_name,) = top_names
        if _SPLIT_NAME.fullmatch(top_name):
            remedy = f'Its classes are one level down, so end the path in "/{top_name}".'
            raise _build_split_error(root, top_names, remedy)


def check_shards(root: PurePath, shards: Iterable[Path], is_single_directory: bool) -> None:
    """Raise if the paths of `shards`, relative to `root`, name several splits.

    With `is_single_directory`, subdirectories count as splits too: a Hub repository has one for each configuration.
    """
    pattern_by_split = {}
    for shard in shards:
        relative_path = shard.relative_to(root)
        name_pattern = f"*{shard.suffix}"
        if match := _SPLIT_NAME.search(shard.name):
            leading_wildcard = "*" if match.start() else ""
            name_pattern = f"{leading_wildcard}{match[0]}{name_pattern}"
        split_names = tuple(_SPLIT_NAME.findall(relative_path.as_posix()))
        configuration = relative_path.parent if is_single_directory else None
        pattern_by_split[split_names, configuration] = relative_path.with_name(name_pattern).as_posix()
    if len(pattern_by_split) > 1:
        raise _build_split_error(root, pattern_by_split.values(), "End the path in one of these.")


def check_column(file: PurePath, values: Collection[str]) -> None:
    """Raise if `values`, a column of the table in `file`, consists of several split names."""
    names = set(values)
    if len(names) > 1 and all(_SPLIT_NAME.fullmatch(name) for name in names):
        raise _build_split_error(file, names, "Save a list for each.")
