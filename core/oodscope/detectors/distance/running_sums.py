"""Cumulative sums and means over neighbours, which give the scores at many values of K in one pass."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks


def compute_running_means(values: Array, ks: Array) -> Array:
    """Return the mean of the first k columns of `values` for each of the increasing `ks`, shape (n_rows, n_ks)."""

    def compute_block(block: slice) -> Array:
        cumulative_sums = values[block, : ks[-1]].cumsum(axis=1, dtype=np.float64)
        return cumulative_sums[:, ks - 1] / ks

    return map_blocks(compute_block, len(values))


def iter_running_sums(values: Array, neighbor_indices: Array, ks: Array, dtype: Any = None) -> Iterator[Array]:
    """Yield `values[neighbor_indices[:, :k]].sum(axis=1)` for each of the increasing `ks`, reusing one buffer."""
    sums = np.zeros((len(neighbor_indices), values.shape[1]), dtype or values.dtype)
    for start, stop in pairwise([0, *ks]):
        for indices in neighbor_indices[:, start:stop].T:
            sums += values.take(indices, axis=0)
        yield sums
