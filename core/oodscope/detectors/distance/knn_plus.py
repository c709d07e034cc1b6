"""KNN+: the distance to the Kth training neighbour."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs
from oodscope.detectors.base import NeighborDetector, Paper
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class KnnPlus(NeighborDetector):
    """The Euclidean distance to the Kth nearest training image, on L2-normalized features."""

    name = "knn-plus"
    formula = r"\lVert \hat z - \hat z_K \rVert"
    paper = Paper("Out-of-Distribution Detection with Deep Nearest Neighbors", "Sun et al.", 2022, "ICML")

    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Return the Euclidean distance to the Kth neighbour at each of `ks`, shape (n_images, n_ks)."""
        cosine_distances = reference.neighbors(outputs, ks[-1]).distances[:, ks - 1]
        return np.sqrt(2 * cosine_distances, dtype=np.float64)
