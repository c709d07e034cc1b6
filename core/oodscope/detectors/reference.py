"""The training outputs, and the cached neighbour searches that detectors share."""

import logging
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec

import numpy as np

from oodscope.cache.keys import INDEXES, NEIGHBORS, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data.outputs import Outputs, normalize_rows
from oodscope.detectors.outputs_cache import get_or_compute_per_image, memoize_array
from oodscope.numerics.neighbors import NeighborGraph, build_neighbor_graph, exact, find_nearest_neighbors, index
from oodscope.runtime.errors import DataError, format_suggestion
from oodscope.runtime.lazy_array import Array, build_lazy_array

logger = logging.getLogger(__name__)

DEFAULT_MAX_K = 100
_MIN_SUBSAMPLE_NEIGHBOR_COUNT = 10
# A subsample's neighbours are filtered from the full pool's. This is the number of candidates that are read, as a
# multiple of the number that is needed on average.
_SUBSAMPLE_OVERSAMPLING_FACTOR = 3
# Maps outputs to the vectors that are searched, shape (n_images, n_dimensions).
VectorFunction = Callable[[Outputs], Array]
# Identifies a `VectorFunction` in the cache: a name, or the key of the fitted state that defines the vectors.
SearchSpace = str | CacheKey


def _get_unit_features(outputs: Outputs) -> Array:
    return outputs.unit


@dataclass(frozen=True, eq=False)
class Reference:
    """The training data that a detector may use, with cached nearest-neighbour search.

    Args:
        train: The outputs of the training set.
        max_k: The minimum number of neighbours per search, so that one search serves every smaller K. Defaults to 100.
        exact: Whether to use exact search even for a large training set. Defaults to False.
        seed: The run's seed, for a detector that draws random numbers. Defaults to 0.
    """

    train: Outputs
    _: KW_ONLY
    max_k: int = DEFAULT_MAX_K
    exact: bool = False
    seed: int = 0

    def head(self) -> tuple[Array, Array]:
        """Get the linear classifier.

        Returns:
            The weight, shape (n_classes, n_features), and the bias, shape (n_classes,), in float64.

        Raises:
            DataError: If `train` has no `head_weight`.
        """
        if self.train.head_weight is None or self.train.head_bias is None:
            raise DataError("The training outputs have no head_weight. Export it with the features.")
        return self.train.head_weight.astype(np.float64), self.train.head_bias.astype(np.float64)

    def neighbors(self, outputs: Outputs, k: int = 0, layer: str | None = None) -> NeighborGraph:
        """Find each image's nearest training images by cosine distance.

        Args:
            outputs: The query images.
            k: The minimum number of neighbours. The search returns `max(k, max_k)`, or all training images if there
                are fewer.
            layer: The entry of `layers` to search. Defaults to the features.

        Returns:
            A graph with `indices` and `distances`, each of shape (n_images, n_neighbors), nearest first.

        Raises:
            DataError: If `outputs` or `train` has no such layer.
        """
        if not layer:
            return self.search("", outputs, k, _get_unit_features)
        return self.search(layer, outputs, k, lambda source: _normalize_layer(source, layer))

    def validate_outputs(self, outputs: Outputs) -> None:
        """Raise `DataError` if `outputs` and `train` differ in their number of features or logits."""
        for name in ("features", "logits"):
            values = getattr(outputs, name)
            train_values = getattr(self.train, name)
            if values is not None and train_values is not None and values.shape[1] != train_values.shape[1]:
                raise DataError(
                    f'Set "{outputs.name}": {values.shape[1]} {name} per image, but "{self.train.name}" has '
                    f"{train_values.shape[1]}. Export both with the same model."
                )

    def search(self, space: SearchSpace, outputs: Outputs, k: int, get_vectors: VectorFunction) -> NeighborGraph:
        """Return the training neighbours of `outputs` among the unit vectors from `get_vectors`, cached as `space`."""
        neighbor_count = max(int(k), self.max_k)

        def compute_graph(part: Outputs) -> CacheEntry:
            queries = get_vectors(part)
            bank = memoize_array(self.train, space, get_vectors)
            indices, products = self._search_bank(space, queries, self.train, bank, neighbor_count)
            graph = build_neighbor_graph(queries, bank, indices, products)
            return {"indices": graph.indices, "distances": graph.distances}

        entry = get_or_compute_per_image(
            outputs, lambda part: self._build_key(space, neighbor_count, self.train, part), compute_graph
        )
        return NeighborGraph(entry["indices"], entry["distances"])

    def find_largest_products(self, space: str, outputs: Outputs, k: int, get_bank: VectorFunction) -> Array:
        """Return the largest inner products of `outputs.unit` with `get_bank(train)`, whose rows may have any norm."""
        neighbor_count = max(int(k), self.max_k)

        def compute_products(part: Outputs) -> CacheEntry:
            bank = memoize_array(self.train, space, get_bank)
            _, products = self._search_bank(space, part.unit, self.train, bank, neighbor_count)
            return {"products": products}

        entry = get_or_compute_per_image(
            outputs, lambda part: self._build_key(space, neighbor_count, self.train, part), compute_products
        )
        return entry["products"]

    def find_pool_neighbors(
        self, pool: Outputs, k: int = 0, space: SearchSpace = "", get_vectors: VectorFunction = _get_unit_features
    ) -> Array:
        """Return the indices of each image's nearest other images in `pool`, shape (n_images, n_neighbors)."""
        if pool.cache.is_subsample:
            neighbor_count = min(max(int(k), _MIN_SUBSAMPLE_NEIGHBOR_COUNT), len(pool) - 1)
        else:
            neighbor_count = max(int(k), self.max_k)

        def compute_indices() -> CacheEntry:
            if pool.cache.is_subsample:
                indices = self._search_subsample(pool, neighbor_count, space, get_vectors)
            else:
                indices = self._search_full_pool(pool, neighbor_count, space, get_vectors)
            return {"indices": indices.astype(np.min_scalar_type(len(pool)), copy=False)}

        key = self._build_key(space, neighbor_count, pool)
        return pool.cache.store.get_or_compute(key, compute_indices)["indices"]

    def find_pool_groups(self, pool: Outputs, k: int) -> Array:
        """Return each image's index followed by those of its `k - 1` nearest pool neighbours, shape (n_images, k)."""
        self_indices = np.arange(len(pool))[:, None]
        neighbor_indices = self.find_pool_neighbors(pool, k - 1)[:, : k - 1]
        return np.hstack([self_indices, neighbor_indices], dtype=np.int32)

    def _build_key(self, space: SearchSpace, neighbor_count: int, searched: Outputs, *queries: Outputs) -> CacheKey:
        vector_keys = [_build_vectors_key(space, outputs) for outputs in (searched, *queries)]
        return CacheKey(NEIGHBORS, neighbor_count, build_search_key(len(searched), self.exact), *vector_keys)

    def _search_bank(
        self,
        space: SearchSpace,
        queries: Array,
        searched: Outputs,
        bank: Array,
        neighbor_count: int,
        excluded_indices: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return the indices and values of each query's largest inner products with `bank`, the vectors of `searched`.

        A large bank is searched with a cached approximate index.
        """
        if not uses_index(len(bank), self.exact):
            return exact.find_largest_products(queries, bank, neighbor_count, excluded_indices)

        def get_cached_index(build_index: Callable[[], Array]) -> Array:
            key = CacheKey(INDEXES, None, _build_vectors_key(space, searched))
            return searched.cache.store.get_or_compute(key, lambda: {"index": build_index()})["index"]

        indices, products, recall = index.find_largest_products(
            queries, bank, neighbor_count, excluded_indices, get_cached_index
        )
        if recall is not None:
            logger.info(f'Neighbours in "{searched.name}" are approximate, with a recall of {recall:.3f} at K = 10.')
        return indices, products

    def _search_full_pool(
        self, pool: Outputs, neighbor_count: int, space: SearchSpace, get_vectors: VectorFunction
    ) -> Array:
        vectors = memoize_array(pool, space, get_vectors)
        indices, products = self._search_bank(space, vectors, pool, vectors, neighbor_count, np.arange(len(pool)))
        return build_neighbor_graph(vectors, vectors, indices, products).indices

    def _search_subsample(
        self, subsample: Outputs, neighbor_count: int, space: SearchSpace, get_vectors: VectorFunction
    ) -> Array:
        """Filter the full pool's neighbour graph to `subsample`, and search anew only where too few remain."""
        ((full_pool, rows),) = subsample.parts
        subsample_indices = np.full(len(full_pool), -1, np.int32)
        subsample_indices[rows] = np.arange(len(subsample))
        candidate_count = _SUBSAMPLE_OVERSAMPLING_FACTOR * neighbor_count * len(full_pool) // len(subsample)
        pool_neighbors = self.find_pool_neighbors(full_pool, 0, space, get_vectors)
        candidates = subsample_indices[pool_neighbors[rows, :candidate_count]]

        is_retained = candidates >= 0
        ranks = is_retained.cumsum(axis=1, dtype=np.int16)
        is_complete = ranks[:, -1] >= neighbor_count
        is_selected = is_retained & (ranks <= neighbor_count) & is_complete[:, None]
        indices = np.empty((len(subsample), neighbor_count), np.min_scalar_type(len(subsample)))
        indices[is_complete] = candidates[is_selected].reshape(is_complete.sum(), neighbor_count)

        incomplete_rows = np.flatnonzero(~is_complete)
        if len(incomplete_rows):
            vectors = memoize_array(subsample, space, get_vectors)
            graph = find_nearest_neighbors(vectors[incomplete_rows], vectors, neighbor_count, incomplete_rows)
            indices[incomplete_rows] = graph.indices
        return indices


def build_search_key(image_count: int, use_exact_search: bool) -> CacheKey:
    """Return the parent key of every result that depends on a neighbour search among `image_count` images."""
    if uses_index(image_count, use_exact_search):
        return CacheKey(NEIGHBORS, None, CacheKey(INDEXES, None))
    return CacheKey(NEIGHBORS, None)


def uses_index(image_count: int, use_exact_search: bool) -> bool:
    """Return whether a search among `image_count` images may use an approximate index."""
    return image_count > index.MAX_EXACT_REFERENCE_COUNT and not use_exact_search and find_spec("faiss") is not None


def _build_vectors_key(space: SearchSpace, outputs: Outputs) -> CacheKey:
    """Return the key of the vectors of `outputs` in `space`."""
    if isinstance(space, CacheKey):
        return CacheKey(NEIGHBORS, None, space, outputs.cache.key)
    return CacheKey(NEIGHBORS, space, outputs.cache.layer_keys.get(space, outputs.cache.key))


def _normalize_layer(outputs: Outputs, layer: str) -> Array:
    if layer not in outputs.layers:
        raise DataError(f'Set "{outputs.name}" has no layer "{layer}". {format_suggestion(layer, outputs.layers)}')
    activations = outputs.layers[layer]
    return build_lazy_array(len(outputs), lambda rows: normalize_rows(activations[rows]))
