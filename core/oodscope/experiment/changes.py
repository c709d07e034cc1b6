"""Detection of changes to a set's files since the study was opened."""

from collections.abc import Callable, Sequence
from pathlib import Path

from oodscope.data import ImageSet
from oodscope.data.source import Source
from oodscope.runtime.errors import OodscopeError


def describe_set_changes(image_set: ImageSet, reopen_source: Callable[[], Source]) -> str | None:
    """Return a sentence on how the files of `image_set` have changed on disk, or None if they have not."""
    old_source = image_set.source.base_source
    if old_source.is_builtin or not old_source.files:
        return None
    try:
        new_source = reopen_source()
        edited_count = _count_edited_files(old_source, new_source.files)
    except OodscopeError as error:
        return f'Set "{image_set.name}" has changed, and no longer opens: {error}'
    old_paths = _collect_paths(old_source)
    new_paths = _collect_paths(new_source)
    change_counts = {
        "added": len(new_paths - old_paths),
        "removed or renamed": len(old_paths - new_paths),
        "edited": edited_count,
    }
    summary = ", ".join(f"{count:,} {change}" for change, count in change_counts.items() if count)
    if not summary and new_source.get_naming_parameters() != old_source.get_naming_parameters():
        summary = "its labels or order"
    if not summary and new_source.listed_metadata != old_source.listed_metadata:
        summary = "its metadata"
    return f'Set "{image_set.name}" has changed ({summary}).' if summary else None


def _collect_paths(source: Source) -> set[Path | str]:
    return {*source.files, *(name for name, _ in source.skipped_files)}


def _count_edited_files(old_source: Source, current_files: Sequence[Path]) -> int:
    existing_paths = set(current_files)
    return sum(
        path in existing_paths and not old_source.is_unchanged(file_index)
        for file_index, path in enumerate(old_source.files)
    )
