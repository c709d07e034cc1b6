"""KNN DistPred: neighbour distances on concatenated features and class probabilities."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, normalize_rows
from oodscope.detectors.base import Need, NeighborDetector
from oodscope.detectors.distance.running_sums import compute_running_means
from oodscope.detectors.papers import BACK_TO_BASICS_PAPER
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array, build_lazy_array


@dataclass(frozen=True)
class KnnDistPred(NeighborDetector):
    """KNN Distance on the features and the class probabilities joined together."""

    name = "knn-distpred"
    formula = r"\frac{1}{K} \sum_{i=1}^{K} (1 - \cos([z, p], [z_i, p_i]))"
    paper = BACK_TO_BASICS_PAPER
    needs = (Need.PROBABILITIES,)

    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Return the mean neighbour distance at each of `ks`, shape (n_images, n_ks)."""
        graph = reference.search(f"{self.name} {self.version}", outputs, ks[-1], _build_search_vectors)
        return compute_running_means(graph.distances, ks)


def _build_search_vectors(outputs: Outputs) -> Array:
    """Return the L2-normalized concatenation of the features and the class probabilities."""
    features = outputs.features
    probabilities = outputs.probabilities
    return build_lazy_array(
        len(outputs), lambda rows: normalize_rows(np.hstack([features[rows], probabilities[rows]], dtype=np.float32))
    )
