"""Per-image arrays that are too large to copy, and whose rows are therefore computed on access."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from oodscope.runtime.shared_arrays import make_read_only

Array = NDArray[Any]
RowSelection = Array | slice

MAX_MATERIALIZED_BYTES = 2**28  # arrays up to this size are computed once and kept in memory
_BLOCK_ROWS = 4096


class LazyArray(NDArrayOperatorsMixin):
    """An array of `count` rows, which `compute_rows` computes on access.

    Indexing by rows computes only those rows. Any other operation computes the entire array, and does not cache it.
    """

    def __init__(self, count: int, compute_rows: Callable[[RowSelection], Array]) -> None:
        first_row = compute_rows(slice(0, 1))
        self._compute_rows = compute_rows
        self.shape = (count, *first_row.shape[1:])
        self.ndim = first_row.ndim
        self.dtype = first_row.dtype
        self.nbytes = count * first_row.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return self._compute_rows(rows)
        if isinstance(rows, tuple):
            return np.asarray(self)[rows]
        rows = np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else np.where(rows < 0, rows + len(self), rows)
        return self._compute_rows(rows.ravel()).reshape(rows.shape + self.shape[1:])

    def take(self, rows: Array, axis: int | None = None) -> Array:
        """Return the entries at `rows` along `axis`, as `numpy.take` does."""
        return self[rows] if axis == 0 else np.asarray(self).take(rows, axis)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = np.empty(self.shape, dtype or self.dtype)
        for start in range(0, len(self), _BLOCK_ROWS):
            values[start : start + _BLOCK_ROWS] = self._compute_rows(slice(start, start + _BLOCK_ROWS))
        return values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (np.asarray(operand) if isinstance(operand, LazyArray) else operand for operand in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


def build_lazy_array(count: int, compute_rows: Callable[[RowSelection], Array]) -> Array:
    """Return the `count` rows that `compute_rows` computes: a read-only array, or a `LazyArray` if it is large."""
    return materialize_if_small(cast(Array, LazyArray(count, compute_rows)))


def materialize_if_small(array: Array) -> Array:
    """Return `array` as a read-only ndarray if it is at most MAX_MATERIALIZED_BYTES, or else unchanged."""
    return make_read_only(np.asarray(array)) if array.nbytes <= MAX_MATERIALIZED_BYTES else array


def concatenate_lazily(parts: Sequence[tuple[Array, RowSelection]]) -> Array:
    """Return a `LazyArray` that concatenates the selected rows of each (array, rows) pair in `parts`."""
    arrays = [array for array, _ in parts]
    selections = [_to_indices(rows, len(array)) for array, rows in parts]
    end_offsets = np.cumsum([len(rows) for rows in selections])
    row_count = int(end_offsets[-1])
    dtype = np.result_type(*(array.dtype for array in arrays))

    def gather_rows(rows: RowSelection) -> Array:
        indices = _to_indices(rows, row_count)
        part_indices = np.searchsorted(end_offsets, indices, side="right")
        values = np.empty((len(indices), *arrays[0].shape[1:]), dtype)
        for part_index in np.flatnonzero(np.bincount(part_indices)).tolist():
            is_in_part = part_indices == part_index
            offsets = indices[is_in_part] - end_offsets[part_index]  # negative: counted from the end of the part
            part_values = arrays[part_index][selections[part_index][offsets]]
            if len(part_values) == len(indices):
                return part_values.astype(dtype, copy=False)
            values[is_in_part] = part_values
        return values

    return cast(Array, LazyArray(row_count, gather_rows))


def _to_indices(rows: RowSelection, row_count: int) -> Array:
    return np.arange(*rows.indices(row_count)) if isinstance(rows, slice) else rows
