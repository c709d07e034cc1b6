"""Protection of the arrays that detectors share.

NumPy enforces the read-only flag, but torch ignores it: `torch.from_numpy(array).sub_(1)` modifies a read-only array.
Private copies for a user's detector would duplicate the training set's features, layers and neighbour graphs. Instead,
a sample of each shared array is compared before and after the user's code, which detects writes to most of an array.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import numpy as np

_SAMPLED_VALUE_COUNT = 251
# By the id of each shared array that is still alive: a reference to the array, and its sampled values.
_snapshots: dict[int, tuple[weakref.ref[Any], bytes]] = {}
_is_detecting = ContextVar("is_detecting", default=False)


class SharedArrayError(ValueError):
    """A shared array was modified in place."""


def make_read_only[Value](value: Value) -> Value:
    """Return a read-only view of `value` if it is a NumPy array, and otherwise `value` itself."""
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    _record_snapshot(view)
    return cast(Value, view)


@contextmanager
def detect_mutations() -> Iterator[None]:
    """Raise `SharedArrayError` on exit if the enclosed code has modified a shared array."""
    for view, _ in _iter_snapshots():
        _record_snapshot(view)  # The owner of the view's base array may have modified it since the last snapshot.
    token = _is_detecting.set(True)
    try:
        yield
    finally:
        try:
            check_not_mutated()
        finally:
            _is_detecting.reset(token)


def check_not_mutated() -> None:
    """Raise `SharedArrayError` if the caller is inside `detect_mutations` and a shared array has changed."""
    if not _is_detecting.get():
        return
    for view, sampled_values in _iter_snapshots():
        if _sample_values(view) != sampled_values:
            raise SharedArrayError("it wrote to a read-only array, perhaps through a tensor")


def _iter_snapshots() -> Iterator[tuple[Any, bytes]]:
    for view_reference, sampled_values in _snapshots.copy().values():
        view = view_reference()
        if view is not None:
            yield view, sampled_values


def _record_snapshot(view: Any) -> None:
    view_id = id(view)
    view_reference = weakref.ref(view, lambda _: _snapshots.pop(view_id, None))
    _snapshots[view_id] = view_reference, _sample_values(view)


def _sample_values(view: Any) -> bytes:
    if not view.size:
        return b""
    flat_indices = np.arange(_SAMPLED_VALUE_COUNT) * view.size // _SAMPLED_VALUE_COUNT
    return view.flat[flat_indices].tobytes()
