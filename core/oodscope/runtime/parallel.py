"""Thread-parallel maps over items and over blocks of rows."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from threadpoolctl import ThreadpoolController

from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import check_cancelled

CPU_COUNT = os.process_cpu_count() or 1

_thread_state = threading.local()


@lru_cache(maxsize=1)
def _get_threadpool_controller(module_count: int) -> ThreadpoolController:
    """Return a controller that is rebuilt when `module_count` changes, since an import may load another BLAS."""
    return ThreadpoolController()


class _SingleThreadedBlas:
    """A reference-counted context that limits BLAS to one thread. The limit is process-wide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._limit = _get_threadpool_controller(len(sys.modules)).select(user_api="blas").limit(limits=1)
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._limit.restore_original_limits()


_single_threaded_blas = _SingleThreadedBlas()


def _mark_worker_thread() -> None:
    _thread_state.is_worker = True


def split_into_blocks(row_count: int, block_size: int) -> list[slice]:
    """Return consecutive slices of at most `block_size` rows that cover `row_count` rows."""
    return [slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size)]


def map_in_parallel[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `work(item)` for each of `items` in order, computed on one thread per core.

    Nested calls and one-item lists run on the calling thread. BLAS is limited to one thread, because parallelizing
    over items also covers the operations between matrix products.
    """
    if getattr(_thread_state, "is_worker", False):
        yield from map(work, items)
    elif isinstance(items, list) and len(items) == 1:
        with _single_threaded_blas:
            result = work(items[0])
        yield result
    else:
        with _single_threaded_blas, ThreadPoolExecutor(CPU_COUNT, initializer=_mark_worker_thread) as executor:
            yield from prefetch(executor, work, items, 2 * CPU_COUNT)


def prefetch[Item, Result](
    executor: Executor, work: Callable[[Item], Result], items: Iterable[Item], count: int
) -> Iterator[Result]:
    """Yield `work(item)` for each of `items` in order, while `executor` computes up to `count` results ahead."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        check_cancelled()
        pending.append(executor.submit(work, item))
        if len(pending) > count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_blocks(work: Callable[[slice], Array], row_count: int, block_size: int = 1024) -> Array:
    """Call `work` in parallel on each slice from `split_into_blocks`, and concatenate the results."""
    return np.concatenate(list(map_in_parallel(work, split_into_blocks(row_count, block_size))))


def run_on_blocks(work: Callable[[slice], object], row_count: int, block_size: int = 1024) -> None:
    """Call `work` in parallel on each slice from `split_into_blocks`, for its side effects."""
    deque(map_in_parallel(work, split_into_blocks(row_count, block_size)), maxlen=0)
