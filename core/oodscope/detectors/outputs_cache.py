"""Caching of the arrays that detectors derive from an `Outputs`."""

from collections.abc import Callable

import numpy as np

from oodscope.cache.keys import VIEWS, CacheKey, hash_bytes
from oodscope.cache.store import CacheEntry
from oodscope.data.outputs import Outputs
from oodscope.runtime.lazy_array import Array, concatenate_lazily
from oodscope.runtime.memoize import memoize
from oodscope.runtime.shared_arrays import make_read_only


def memoize_array(outputs: Outputs, name: str | CacheKey, compute: Callable[[Outputs], Array]) -> Array:
    """Return `compute(outputs)` as a read-only array that stays in memory, under `name`, as long as `outputs` does."""
    memo_key = name.hash if isinstance(name, CacheKey) else name
    return memoize(outputs.cache.memo, memo_key, lambda: make_read_only(compute(outputs)))


def get_or_compute_per_image(
    outputs: Outputs, build_key: Callable[[Outputs], CacheKey], compute: Callable[[Outputs], CacheEntry], *names: str
) -> CacheEntry:
    """Return the arrays `names` (default: all) that `compute` returns, each with one row per image of `outputs`.

    If `outputs` comes from `Outputs.join`, `compute` runs on all rows of each source set, and the joined rows are then
    selected. Each result is cached under `build_key(source)`, so pools that contain the same set share it.
    """

    def gather_arrays(source: Outputs) -> CacheEntry:
        if not source.parts:
            entry = source.cache.store.get_or_compute(build_key(source), lambda: compute(source))
            return {name: entry[name] for name in names or entry}
        part_entries = [(gather_arrays(part), rows) for part, rows in source.parts]
        first_entry, _ = part_entries[0]
        return {name: concatenate_lazily([(entry[name], rows) for entry, rows in part_entries]) for name in first_entry}

    return {name: make_read_only(np.asarray(values)) for name, values in gather_arrays(outputs).items()}


def subsample_pool(pool: Outputs, indices: Array, use_cache: bool = False) -> Outputs:
    """Return the rows `indices` of `pool` as a new pool. `indices` must not contain duplicates.

    With `use_cache`, subsamples with equal `indices` share their results in memory.
    """
    subsample = Outputs.join((pool, indices))
    subsample.cache.is_subsample = True
    if use_cache:
        indices_hash = hash_bytes(indices.astype(np.int64).tobytes())
        subsample.attach_cache(pool.cache.store, CacheKey(VIEWS, indices_hash, pool.cache.key))
    return subsample
