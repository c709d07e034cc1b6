"""`memoize` and `locked_cached_property` under concurrent threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from oodscope.runtime.memoize import locked_cached_property, memoize

THREAD_COUNT = 8
BARRIER_TIMEOUT_SECONDS = 10


class LazyValue:
    def __init__(self, compute):
        self.compute = compute

    @locked_cached_property
    def value(self):
        return self.compute()


def create_object_slowly():
    time.sleep(0.05)
    return object()


def call_concurrently(function):
    """Return the results of `THREAD_COUNT` simultaneous calls of `function(thread_index)`."""
    barrier = threading.Barrier(THREAD_COUNT, timeout=BARRIER_TIMEOUT_SECONDS)

    def wait_and_call(thread_index):
        barrier.wait()
        return function(thread_index)

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return list(executor.map(wait_and_call, range(THREAD_COUNT)))


def test_memoize_computes_once_for_concurrent_callers():
    memo = {}
    compute = Mock(side_effect=create_object_slowly)
    values = call_concurrently(lambda _: memoize(memo, "key", compute))
    assert compute.call_count == 1
    assert values == [memo["key"]] * THREAD_COUNT


def test_memoize_computes_different_keys_concurrently():
    memo = {}
    # The barrier times out unless all computations are running at once.
    barrier = threading.Barrier(THREAD_COUNT, timeout=BARRIER_TIMEOUT_SECONDS)
    arrival_indices = call_concurrently(lambda key: memoize(memo, key, barrier.wait))
    assert sorted(arrival_indices) == list(range(THREAD_COUNT))


def test_memoize_retries_after_exception_and_caches_none():
    memo = {}
    compute = Mock(side_effect=[ValueError("first attempt"), None])
    with pytest.raises(ValueError, match="first attempt"):
        memoize(memo, "key", compute)
    assert memo == {}
    assert call_concurrently(lambda _: memoize(memo, "key", compute)) == [None] * THREAD_COUNT
    assert compute.call_count == 2


def test_locked_cached_property_computes_once_for_concurrent_callers():
    compute = Mock(side_effect=create_object_slowly)
    instance = LazyValue(compute)
    values = call_concurrently(lambda _: instance.value)
    assert compute.call_count == 1
    assert len(set(values)) == 1


def test_locked_cached_property_computes_different_instances_concurrently():
    barrier = threading.Barrier(THREAD_COUNT, timeout=BARRIER_TIMEOUT_SECONDS)
    arrival_indices = call_concurrently(lambda _: LazyValue(barrier.wait).value)
    assert sorted(arrival_indices) == list(range(THREAD_COUNT))
