"""The cache keys of a pool, and the arrays that are cached under them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from oodscope.cache.keys import METRICS, POOLS, CacheKey, Stage
from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet
from oodscope.detectors import Detector
from oodscope.detectors.caching import build_scores_key
from oodscope.detectors.reference import build_search_key
from oodscope.experiment.run import Run
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property


@dataclass(frozen=True)
class CachedArray:
    """An array's cache key and the function that computes it, so that `Job.run` and `Job.is_done` share one key."""

    store: CacheStore
    key: CacheKey
    compute: Callable[[], Array]

    def get(self) -> Array:
        """Return the read-only array, computing it on a cache miss."""
        return self.store.get_or_compute(self.key, lambda: {"values": self.compute()})["values"]

    def is_cached(self) -> bool:
        """Return whether `get` would compute nothing."""
        return self.store.find(self.key) is not None


class PoolCache:
    """The store and keys of the pool that concatenates `sets` under `run`."""

    def __init__(self, run: Run, sets: Sequence[ImageSet]) -> None:
        self.store = run.store
        self._run = run
        self._sets = sets

    @locked_cached_property
    def key(self) -> CacheKey:
        """The key of the pool's outputs."""
        return CacheKey(POOLS, None, *map(self._run.get_outputs_key, self._sets))

    @locked_cached_property
    def neighbors_key(self) -> CacheKey:
        """The parent key of results that depend on a neighbour search in the pool or in the training set."""
        return CacheKey(POOLS, None, self.key, self._train_key, self._search_key)

    def get_scores_key(self, detector: Detector) -> CacheKey:
        """Return the parent key of results that depend on the scores of `detector` on the pool."""
        detector = self._run.resolve_detector(detector)
        scores_key = build_scores_key(detector, self._train_key, self.key, self._search_key)
        if detector.group == 1:
            return scores_key
        return CacheKey(POOLS, detector.group, scores_key, self.neighbors_key)

    def define_array(
        self, parameters: Any, compute: Callable[[], Array], *parents: CacheKey, stage: Stage = METRICS
    ) -> CachedArray:
        """Return the array that the JSON value `parameters` and `parents` identify, without computing it."""
        return CachedArray(self.store, CacheKey(stage, parameters, *parents), compute)

    def get_or_compute_array(
        self, parameters: Any, compute: Callable[[], Array], *parents: CacheKey, stage: Stage = METRICS
    ) -> Array:
        """Return the read-only array that `parameters` and `parents` identify, calling `compute` on a cache miss."""
        return self.define_array(parameters, compute, *parents, stage=stage).get()

    @property
    def _train_key(self) -> CacheKey:
        return self._run.get_outputs_key(self._run.sets["train"])

    @locked_cached_property
    def _search_key(self) -> CacheKey:
        searched_count = max(sum(map(len, self._sets)), len(self._run.sets["train"]))
        return build_search_key(searched_count, self._run.use_exact_search)
