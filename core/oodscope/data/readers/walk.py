"""Recursive listing of a directory, on disk or in an archive."""

import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from oodscope.cache.store import CacheStore
from oodscope.data.readers.archives import ArchiveMember, FilePath
from oodscope.data.readers.file_names import is_system_file
from oodscope.runtime.errors import DataError


def list_files(directory: FilePath, store: CacheStore) -> Sequence[FilePath]:
    """Return the files below `directory` in the order of torchvision's ImageFolder.

    System files, the cache in `store` and the `.saved` directories of studies are skipped.
    """
    if isinstance(directory, ArchiveMember):
        return directory.list_files()

    cache_directory = store.root.resolve()
    visited_directories: set[Path] = set()

    def should_enter(child: Path) -> bool:
        target = child.resolve()
        is_ancestor = child.parent.resolve().is_relative_to(target)
        is_ignored = is_system_file(child.name) or target == cache_directory or child.suffix == ".saved"
        return not (is_ancestor or is_ignored or target in visited_directories)

    sort_keys = []
    # Symlinks are followed last, so that a directory that is also reachable without one keeps its name and class.
    pending_roots = deque([directory])
    while pending_roots:
        root = pending_roots.popleft()
        if root.resolve() in visited_directories:
            continue
        for parent, child_names, file_names in os.walk(root, onerror=_raise_listing_error):
            visited_directories.add(Path(parent).resolve())
            child_names[:] = sorted(name for name in child_names if should_enter(Path(parent, name)))
            pending_roots.extend(Path(parent, name) for name in child_names if Path(parent, name).is_symlink())
            class_directory = Path(parent).relative_to(directory).parts[:1]
            sort_keys += [(class_directory, parent, name) for name in file_names if not is_system_file(name)]
    return [Path(parent, name) for _, parent, name in sorted(sort_keys)]


def _raise_listing_error(error: OSError) -> None:
    raise DataError(f"Cannot list {error.filename}: {error.strerror}.")
