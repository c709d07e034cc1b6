"""Thread-safe in-memory memoization. Results that must outlive the process belong in `CacheStore`."""

import threading
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

Memo = MutableMapping[Any, Any]

# One lock for each (id of a memo, key) that is being computed. It is freed when its last thread has finished.
_entry_locks: WeakValueDictionary[tuple[int, Hashable], threading.RLock] = WeakValueDictionary()
_registry_lock = threading.Lock()


def memoize[Value](memo: Memo, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Return `memo[key]`, storing the result of `compute` there first if `key` is missing.

    Concurrent callers with the same `key` wait for the first. The owner of `memo` determines the value's lifetime.
    """
    if key not in memo:
        with _registry_lock:
            entry_lock = _entry_locks.setdefault((id(memo), key), threading.RLock())
        with entry_lock:
            if key not in memo:
                memo[key] = compute()
    return memo[key]


class locked_cached_property[Value]:
    """A thread-safe `functools.cached_property`: `memoize` applied to the instance's `__dict__`."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return memoize(vars(instance), self._compute.__name__, lambda: self._compute(instance))
