"""KNN Distance: the mean cosine distance to the training neighbours."""

from dataclasses import dataclass

from oodscope.data.outputs import Outputs
from oodscope.detectors.base import NeighborDetector
from oodscope.detectors.distance.running_sums import compute_running_means
from oodscope.detectors.papers import BACK_TO_BASICS_PAPER
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class KnnDistance(NeighborDetector):
    """The mean cosine distance to the K nearest training images."""

    name = "knn-distance"
    formula = r"\frac{1}{K} \sum_{i=1}^{K} (1 - \hat z \cdot \hat z_i)"
    paper = BACK_TO_BASICS_PAPER

    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Return the mean neighbour distance at each of `ks`, shape (n_images, n_ks)."""
        return compute_running_means(reference.neighbors(outputs, ks[-1]).distances, ks)
