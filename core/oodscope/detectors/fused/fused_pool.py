"""The default transductive detector: `fused` plus a term for the local density ratio in the pool."""

from dataclasses import dataclass, replace

import numpy as np

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Need
from oodscope.detectors.fused.components import NEIGHBOR_COUNT
from oodscope.detectors.fused.fused import EXPLANATION_Z_THRESHOLD, Fused, standardize_by_id_set
from oodscope.detectors.outputs_cache import memoize_array
from oodscope.detectors.reference import Reference
from oodscope.numerics.local_density import POOL_NEIGHBOR_COUNT, SEARCH_NEIGHBOR_COUNT, compute_density_boost
from oodscope.numerics.neighbors import NeighborGraph, compute_cosine_distances
from oodscope.runtime import memory
from oodscope.runtime.lazy_array import Array, LazyArray

# An explanation mentions similar outliers only if there are at least this many.
_MIN_SIMILAR_OUTLIER_COUNT = 2


@dataclass(frozen=True)
class FusedPool(Fused):
    """The fused score, raised where unusual images lie closer to each other than to the training images.

    An isolated outlier keeps its fused score, and near duplicates count as one image.
    """

    name = "fused-pool"
    formula = r"\text{fused} + 0.8\, \text{gate} \cdot \max(0, z_{\text{density ratio}})"
    needs = (Need.POOL,)
    traits = replace(Fused.traits, uses_entire_pool=True)

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the `fused` scores of the pool `outputs` plus the density boost."""
        inductive_scores = super().score(reference, outputs)
        if len(outputs) <= POOL_NEIGHBOR_COUNT:
            return inductive_scores
        vectors = memoize_array(outputs, self.space_key, self._compute_pool_vectors)
        train_distances = self.find_train_neighbors(reference, outputs).distances
        neighbor_indices = reference.find_pool_neighbors(
            outputs, SEARCH_NEIGHBOR_COUNT, self.space_key, self._compute_pool_vectors
        )
        neighbor_indices = neighbor_indices[:, :SEARCH_NEIGHBOR_COUNT].astype(np.int32)
        pool_graph = NeighborGraph(neighbor_indices, compute_cosine_distances(vectors, vectors, neighbor_indices))
        boost = compute_density_boost(inductive_scores, pool_graph, train_distances, len(reference.train))
        return inductive_scores + boost

    def list_score_causes(self, reference: Reference, pool: Outputs, index: int, id_count: int) -> list[str]:
        """Return the causes from `fused`, and the number of outliers in `pool` that are similar to row `index`."""
        inductive_causes = super().list_score_causes(reference, pool, index, id_count)

        def compute_z_scores(outputs: Outputs) -> Array:
            return standardize_by_id_set(Fused.score(self, reference, outputs), id_count)

        is_outlier = memoize_array(pool, f"{self.space_key.hash} inductive", compute_z_scores) > EXPLANATION_Z_THRESHOLD
        outlier_indices = np.flatnonzero(is_outlier)
        other_outlier_indices = outlier_indices[outlier_indices != index]
        vectors = memoize_array(pool, self.space_key, self._compute_pool_vectors)
        outlier_distances = compute_cosine_distances(vectors[[index]], vectors, other_outlier_indices[None])
        train_graph = self.find_train_neighbors(reference, Outputs.join((pool, np.array([index]))))
        train_distance = train_graph.distances[0, :NEIGHBOR_COUNT].mean()
        similar_count = int((outlier_distances < train_distance).sum())
        if similar_count < _MIN_SIMILAR_OUTLIER_COUNT:
            return inductive_causes
        if is_outlier[index]:
            return [f"it is one of about {similar_count + 1:,} unusual images that are alike", *inductive_causes]
        return [f"it is closer to {similar_count:,} unusual images than to the training images"]

    def _compute_pool_vectors(self, pool: Outputs) -> Array:
        """Return the search vectors of `pool`, materialized if they fit in a third of the available memory."""
        # Each row is read many times, and a lazy array repeats a matrix product for every read.
        vectors = self.spaces.compute_search_vectors(pool)
        if isinstance(vectors, LazyArray) and vectors.nbytes < memory.get_available_bytes() / 3:
            return np.asarray(vectors)
        return vectors
