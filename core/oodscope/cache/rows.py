"""Per-image records, stored in `.npy` shards of structured arrays and looked up by image digest."""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oodscope.runtime import memory
from oodscope.runtime.lazy_array import Array

DIGEST_DTYPE = "S32"
CORRUPT_FILE_ERRORS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


@dataclass(frozen=True)
class CachedRows:
    """The locations of a sequence of records. A shard is memory-mapped only while it is being read.

    Attributes:
        shards: The paths of the shards.
        shard_indices: Each record's index into `shards`, shape (n_rows,).
        shard_offsets: Each record's index within its shard, shape (n_rows,).
        reload: Locates or recomputes the records if their shards have since been pruned, deleted or merged.
    """

    shards: list[Path]
    shard_indices: Array
    shard_offsets: Array
    reload: Callable[[], CachedRows] | None = None

    def list_fields(self) -> list[str]:
        """Return the names of the records' fields, except the digest."""
        return self._read_or_reload(lambda rows: rows._read_field_names())

    def read(self, field: str, row_indices: Array | slice = slice(None)) -> Array:
        """Return `field` of the records at `row_indices`, shape (n_selected, ...)."""
        return self._read_or_reload(lambda rows: rows._read_field(field, row_indices))

    def _read_or_reload[Value](self, read: Callable[[CachedRows], Value]) -> Value:
        """Return `read(self)`, retrying once with reloaded rows if a shard is missing."""
        try:
            return read(self)
        except FileNotFoundError:
            if self.reload is None:
                raise
            return read(self.reload())

    def _read_field_names(self) -> list[str]:
        records = np.load(self.shards[self.shard_indices[0]], mmap_mode="r")
        return list(records.dtype.names[1:])

    def _read_field(self, field: str, row_indices: Array | slice) -> Array:
        """Gather `field` at `row_indices`, opening each shard once."""
        shard_indices = self.shard_indices[row_indices]
        shard_offsets = self.shard_offsets[row_indices]
        row_count = len(shard_indices)
        order = np.argsort(shard_indices, kind="stable")
        shard_boundaries = np.flatnonzero(np.diff(shard_indices[order])) + 1
        values = np.empty(0)
        for output_indices in np.split(order, shard_boundaries):
            shard_path = self.shards[shard_indices[output_indices[0]]]
            column = np.load(shard_path, mmap_mode="r")[field]
            if not len(values):  # The first shard determines the shape and dtype.
                memory.require_memory(row_count * column[:1].nbytes, f"Holding the {field} of {row_count:,} images")
                values = np.empty((row_count, *column.shape[1:]), column.dtype)
            values[output_indices] = column[shard_offsets[output_indices]]
        return values


def to_records(arrays: Mapping[str, Array]) -> Array:
    """Return a structured array with one field for each of `arrays`, which must include "digest"."""
    fields = [(name, values.dtype, values.shape[1:]) for name, values in arrays.items()]
    records = np.empty(len(arrays["digest"]), fields)
    for name, values in arrays.items():
        records[name] = values
    return records


def read_shard_digests(shard_path: Path) -> Array:
    """Return the digests of the records in `shard_path`, or an empty array if the shard is corrupt."""
    try:
        return np.array(np.load(shard_path, mmap_mode="r")["digest"])
    except CORRUPT_FILE_ERRORS:
        return np.empty(0, DIGEST_DTYPE)


def find_rows(shard_directory: Path, digests: Array) -> tuple[CachedRows, Array]:
    """Return the locations of `digests` in `shard_directory`, and the first index of each digest that is missing.

    The locations are readable only if no digest is missing.
    """
    shard_paths = sorted(shard_directory.glob("*.npy"))
    digests_by_shard = [read_shard_digests(path) for path in shard_paths]
    shard_starts = np.cumsum([0, *map(len, digests_by_shard)])
    stored_count = shard_starts[-1]
    # Stored digests come first, so a digest is missing if its first occurrence is among the requested ones.
    all_digests = np.concatenate([*digests_by_shard, digests])
    _, unique_indices, inverse = np.unique(all_digests, return_index=True, return_inverse=True)
    first_indices = unique_indices[inverse[stored_count:]]
    shard_indices = np.searchsorted(shard_starts, first_indices, side="right") - 1
    shard_offsets = first_indices - shard_starts[shard_indices]
    missing_indices = np.unique(first_indices[first_indices >= stored_count]) - stored_count
    return CachedRows(shard_paths, shard_indices, shard_offsets), missing_indices
