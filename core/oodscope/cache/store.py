"""The cache store, which holds entries of named values and per-image records."""

import json
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache

from oodscope.cache.files import (
    acquire_file_lock,
    open_atomic,
    remove_stale_temporary_directories,
    translate_write_errors,
)
from oodscope.cache.keys import HASH_LENGTH, STAGES, CacheKey, hash_bytes
from oodscope.cache.rows import CORRUPT_FILE_ERRORS, CachedRows, find_rows, read_shard_digests, to_records
from oodscope.runtime.errors import StorageError, UserCodeError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import split_into_blocks
from oodscope.runtime.progress import ProgressCallback, open_progress_bar
from oodscope.runtime.shared_arrays import check_not_mutated, make_read_only

# Arrays and JSON values, by name.
CacheEntry = Mapping[str, Any]

# A larger array gets a separate `.npy` file, which is memory-mapped.
MEMORY_MAP_THRESHOLD_BYTES = 2**25
_MEMORY_CACHE_BYTES = 2**27
_ENTRY_OVERHEAD_BYTES = 4000
# Shards below this size are merged once there are more than `_MAX_SMALL_SHARD_COUNT` of them.
_SMALL_SHARD_BYTES = 2**20
_MAX_SMALL_SHARD_COUNT = 8
_HASH_PATTERN = "[0-9a-f]" * HASH_LENGTH
# The member of an entry's `.npz` file that holds its JSON values, its large arrays' names and its provenance.
_METADATA_MEMBER = "__record__"
_memory_cache_lock = threading.Lock()  # Held only for one lookup or insertion.


class CacheStore:
    """A cache in the directory `root`, or in memory only if `root` is None.

    An entry is stored in `STAGE/HASH.npz`, and per-image records in shards under `STAGE/HASH/`.

    Attributes:
        mutated_by: The label of a detector that modified a read-only array, which invalidates all entries in memory.
    """

    def __init__(self, root: Path | None = None) -> None:
        self._root = root
        self._memory_cache: MutableMapping[str, CacheEntry] = (
            LRUCache(_MEMORY_CACHE_BYTES, _estimate_entry_bytes) if root else {}
        )
        self.mutated_by: str | None = None

    @property
    def root(self) -> Path:
        """The cache directory."""
        assert self._root, "an in-memory store has no directory"
        return self._root

    def _get_path(self, key: CacheKey, suffix: str = "") -> Path:
        return self.root / key.stage.name / f"{key.hash}{suffix}"

    def find(self, key: CacheKey) -> CacheEntry | None:
        """Return the entry of `key` with read-only arrays, or None if it is missing or corrupt."""
        if self.mutated_by:
            raise UserCodeError(
                f'Detector "{self.mutated_by}" modified a shared array in place. Fix the detector, and restart.'
            )
        with _memory_cache_lock:
            entry = self._memory_cache.get(key.hash)
        if entry is None and self._root and key.is_persistent:
            entry = _read_entry(self._get_path(key, ".npz"))
            return None if entry is None else self._cache_in_memory(key, entry)
        return entry

    def get_or_compute(self, key: CacheKey, compute: Callable[[], CacheEntry]) -> CacheEntry:
        """Return the entry of `key` with read-only arrays, storing the result of `compute` on a cache miss."""
        check_not_mutated()
        entry = self.find(key)
        if entry is not None:
            return entry
        if not (self._root and key.is_persistent):
            return self._cache_in_memory(key, compute())
        path = self._get_path(key, ".npz")
        with acquire_file_lock(path):
            entry = _read_entry(path)  # The lock's previous holder may have written it.
            if entry is None:
                entry = _write_entry(path, compute(), key)
        return self._cache_in_memory(key, entry)

    def _cache_in_memory(self, key: CacheKey, entry: CacheEntry) -> CacheEntry:
        """Return `entry` with read-only arrays, and keep it in memory unless it is large."""
        read_only_entry = {name: make_read_only(value) for name, value in entry.items()}
        # A large entry would evict all others, and is cheap to memory-map again.
        if not self._root or _estimate_entry_bytes(read_only_entry) <= MEMORY_MAP_THRESHOLD_BYTES:
            with _memory_cache_lock:
                self._memory_cache[key.hash] = read_only_entry
        return read_only_entry

    def count_missing_rows(self, key: CacheKey, digests: Array) -> int:
        """Return the number of distinct `digests` that have no record under `key`."""
        _, missing_indices = find_rows(self._get_path(key), digests)
        return len(missing_indices)

    def get_or_compute_rows(
        self,
        key: CacheKey,
        digests: Array,
        compute: Callable[[Array, ProgressCallback], CacheEntry],
        progress_label: str,
        shard_size: int = 1024,
    ) -> CachedRows:
        """Return one record under `key` for each of `digests`, computing those that are missing.

        `compute(indices, advance)` receives up to `shard_size` indices into `digests` and a progress callback. It
        returns named arrays of shape (len(indices), ...).
        """
        shard_directory = self._get_path(key)
        rows, missing_indices = find_rows(shard_directory, digests)
        if len(missing_indices):
            with acquire_file_lock(shard_directory / "shards"):
                _merge_small_shards(shard_directory)
                _, missing_indices = find_rows(shard_directory, digests)
                missing_count = len(missing_indices)
                with open_progress_bar(progress_label, missing_count) as advance:
                    for block in split_into_blocks(missing_count, shard_size):
                        indices = missing_indices[block]
                        records = to_records({"digest": digests[indices], **compute(indices, advance)})
                        self._check_disk_space(records.itemsize * (missing_count - block.start), progress_label)
                        _save_shard(shard_directory, records)
                rows, _ = find_rows(shard_directory, digests)
        reload = partial(self.get_or_compute_rows, key, digests, compute, progress_label, shard_size)
        return replace(rows, reload=reload)

    def _check_disk_space(self, required_bytes: int, progress_label: str) -> None:
        free_bytes = shutil.disk_usage(self.root).free
        if required_bytes > free_bytes:
            raise StorageError(
                f"{progress_label} needs {required_bytes / 1e6:,.0f} MB in {self.root}, whose disk has "
                f"{free_bytes / 1e6:,.0f} MB free. Free some disk space, or choose another directory with --cache."
            )

    def list_files(self) -> list[Path]:
        """Return the files whose names match those of entries and shards. Other files may belong to the user."""
        patterns = (
            f"*/{_HASH_PATTERN}.npz",
            f"*/{_HASH_PATTERN}.[0-9]*.npy",
            f"*/{_HASH_PATTERN}/{_HASH_PATTERN}.np[yz]",
        )
        return sorted(path for pattern in patterns for path in self.root.glob(pattern))

    def prune(self, keys: Iterable[CacheKey], digests: Array) -> int:
        """Delete unused files, and return the number of bytes freed.

        An entry is kept if its stage versions are current and its study-defined ancestors are in the lineage of
        `keys`. A shard is kept if its key is in that lineage and it holds one of `digests`.
        """
        used_hashes = {ancestor.hash for key in keys for ancestor in key.iter_lineage()}
        used_digests = set(digests.tolist())
        current_versions = {(stage.name, stage.version) for stage in STAGES.values()}

        def is_used(path: Path) -> bool:
            is_shard = path.parent.parent != self.root
            if is_shard:
                if path.parent.name not in used_hashes:
                    return False
                return not used_digests.isdisjoint(read_shard_digests(path).tolist())
            entry_path = path.with_name(f"{path.name[:HASH_LENGTH]}.npz")
            with suppress(*CORRUPT_FILE_ERRORS), np.load(entry_path) as archive:
                provenance = json.loads(archive[_METADATA_MEMBER].tobytes())["origin"]
                has_used_ancestors = used_hashes.issuperset(provenance["fixed"])
                return has_used_ancestors and current_versions.issuperset(provenance["versions"].items())
            return path.suffix == ".npz"  # An archive without the metadata may belong to the user.

        unused_paths = [path for path in self.list_files() if not is_used(path)]
        freed_bytes = 0
        for path in unused_paths:
            with translate_write_errors(path):
                freed_bytes += path.stat().st_size
                path.unlink()
                path.with_name(path.name + ".lock").unlink(missing_ok=True)
        self._remove_unused_directories(used_hashes)
        return freed_bytes

    def _remove_unused_directories(self, used_hashes: set[str]) -> None:
        """Remove stale temporary directories, and empty shard directories whose key is not in `used_hashes`."""
        for directory in [*self.root.glob("*/"), *self.root.glob(f"*/{_HASH_PATTERN}/")]:
            remove_stale_temporary_directories(directory)
        for directory in self.root.glob(f"*/{_HASH_PATTERN}/"):
            if directory.name not in used_hashes and all(path.name == "shards.lock" for path in directory.iterdir()):
                shutil.rmtree(directory, ignore_errors=True)


def _estimate_entry_bytes(entry: CacheEntry) -> int:
    return _ENTRY_OVERHEAD_BYTES + sum(value.nbytes for value in entry.values() if isinstance(value, np.ndarray))


def _save_array(path: Path, values: Array) -> None:
    with open_atomic(path) as file:
        np.save(file, values, allow_pickle=False)


def _save_shard(shard_directory: Path, records: Array) -> Path:
    """Save `records` under the hash of their digests, and return the shard's path."""
    path = shard_directory / f"{hash_bytes(records['digest'].tobytes())}.npy"
    _save_array(path, records)
    return path


def _merge_small_shards(shard_directory: Path) -> None:
    """Merge the small shards in `shard_directory` if there are too many.

    Each lookup opens every shard, and a recurring job that adds a few images per run would create thousands.
    """
    # Merging is optional: Windows cannot delete a memory-mapped shard, and lookups skip a corrupt one.
    with suppress(*CORRUPT_FILE_ERRORS):
        shard_paths = sorted(shard_directory.glob("*.npy"))
        small_paths = [path for path in shard_paths if path.stat().st_size < _SMALL_SHARD_BYTES]
        readable_paths = [path for path in small_paths if len(read_shard_digests(path))]
        if len(readable_paths) > _MAX_SMALL_SHARD_COUNT:
            records = np.concatenate([np.load(path) for path in readable_paths])
            merged_path = _save_shard(shard_directory, records)
            for path in set(readable_paths) - {merged_path}:
                path.unlink()


def _write_entry(path: Path, entry: CacheEntry, key: CacheKey) -> CacheEntry:
    """Write `entry` to the `.npz` file `path`, and return the values that `_read_entry` would return."""
    arrays = {name: np.asarray(value) for name, value in entry.items() if isinstance(value, np.ndarray | np.generic)}
    large_names = [name for name, values in arrays.items() if values.nbytes > MEMORY_MAP_THRESHOLD_BYTES]
    json_values = {name: value for name, value in entry.items() if name not in arrays}
    metadata = json.dumps({"plain": json_values, "large": large_names, "origin": key.get_provenance()}).encode()
    for index, name in enumerate(large_names):
        _save_array(path.with_suffix(f".{index}.npy"), arrays[name])
    # The prefix keeps the arrays' names apart from the parameters of `np.savez`.
    members: dict[str, Any] = {f"_{name}": values for name, values in arrays.items() if name not in large_names}
    members[_METADATA_MEMBER] = np.frombuffer(metadata, np.uint8)
    # The `.npz` file is written last, so its existence implies that of the large arrays.
    with open_atomic(path) as file:
        np.savez(file, allow_pickle=False, **members)
    return arrays | json.loads(metadata)["plain"]


def _read_entry(path: Path) -> CacheEntry | None:
    """Return the entry in the `.npz` file `path`, or None if it is missing or corrupt."""
    with suppress(*CORRUPT_FILE_ERRORS), path.open("rb") as file, np.load(file) as archive:
        metadata = json.loads(archive[_METADATA_MEMBER].tobytes())
        arrays = {name.removeprefix("_"): archive[name] for name in archive.files if name != _METADATA_MEMBER}
        for index, name in enumerate(metadata["large"]):
            memory_map = np.load(path.with_suffix(f".{index}.npy"), mmap_mode="r")
            arrays[name] = np.asarray(memory_map)
        return arrays | metadata["plain"]
    return None
