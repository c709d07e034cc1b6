"""The size of the cache, and the pruning of entries that no study uses."""

import json
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

from oodscope.cache.files import acquire_file_lock, open_atomic
from oodscope.cache.keys import CacheKey, hash_json
from oodscope.experiment import Workspace
from oodscope.runtime.errors import OodscopeError, StorageError

logger = logging.getLogger(__name__)


def register_study(workspace: Workspace) -> None:
    """Record in the cache that this study uses it, so that pruning for another study keeps its entries."""
    if workspace.study.path is None:
        return
    try:
        study_path = Path(os.path.relpath(workspace.study.path, workspace.store.root.resolve())).as_posix()
    except ValueError:  # The study is on another Windows drive.
        study_path = workspace.study.path.as_posix()
    record_path = workspace.store.root / "studies" / f"{hash_json(study_path)}.json"
    record = json.dumps(study_path).encode()
    if not record_path.exists() or record_path.stat().st_size != len(record):
        with acquire_file_lock(record_path), open_atomic(record_path) as file:
            file.write(record)


@contextmanager
def mark_cache_in_use(cache_directory: Path) -> Iterator[None]:
    """Prevent pruning of `cache_directory` by holding a file lock, which is released even if the process is killed."""
    with ExitStack() as stack:
        with suppress(OodscopeError):  # A read-only cache cannot be pruned either.
            stack.enter_context(acquire_file_lock(cache_directory / "servers" / uuid.uuid4().hex))
        yield


def _is_cache_in_use(cache_directory: Path) -> bool:
    """Return whether a server holds a lock on `cache_directory`, and delete the lock files of stopped servers."""
    from filelock import FileLock, Timeout

    for lock_path in cache_directory.glob("servers/*.lock"):
        try:
            with FileLock(lock_path, blocking=False):
                pass
        except Timeout:
            return True
        lock_path.unlink(missing_ok=True)
    return False


def compute_cache_sizes(workspace: Workspace) -> pd.DataFrame:
    """Return one row per cache stage, with the columns `stage`, `entries` and `megabytes`."""
    store = workspace.store
    rows = [(path.relative_to(store.root).parts[0], path.stat().st_size / 1e6) for path in store.list_files()]
    sizes_by_stage = pd.DataFrame(rows, columns=["stage", "size"]).groupby("stage")["size"]
    return sizes_by_stage.agg(entries="size", megabytes="sum").reset_index()


def prune_cache(workspace: Workspace) -> int:
    """Delete the entries that no study registered in the cache still uses, and return the number of bytes freed."""
    register_study(workspace)
    cache_directory = workspace.store.root
    if _is_cache_in_use(cache_directory):
        logger.warning("Nothing is removed while a dashboard uses this cache, because its pages may need the entries.")
        return 0
    used_keys: list[CacheKey] = []
    used_digests = []
    for record_path in cache_directory.glob("studies/*.json"):
        try:
            study_path = cache_directory.resolve() / json.loads(record_path.read_text())
            if not study_path.exists():
                continue
            registered_workspace = Workspace(study_path, cache_directory)
            registered_workspace.check_no_missing_sets()
            used_keys += registered_workspace.iter_cache_keys()
        except (OodscopeError, ValueError) as error:
            raise StorageError(
                f"Nothing was removed, because a study that shares this cache does not open: {error}"
            ) from error
        for image_set in registered_workspace.input_sets.values():
            used_digests += [image_set.source_digests, image_set.digests, image_set.source.file_stamps]
    return workspace.store.prune(used_keys, np.concatenate(used_digests))
