"""KNN Prediction: the cross-entropy between an image's prediction and its training neighbours' mean prediction."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs
from oodscope.detectors.base import Need, NeighborDetector
from oodscope.detectors.distance.running_sums import iter_running_sums
from oodscope.detectors.papers import BACK_TO_BASICS_PAPER
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks

_MIN_PROBABILITY = 1e-12
_BLOCK_SIZE = 512


@dataclass(frozen=True)
class KnnPrediction(NeighborDetector):
    """The cross-entropy between the image's class probabilities and their mean over its K nearest training images."""

    name = "knn-prediction"
    formula = r"-\sum_c p_c \log \Big(\frac{1}{K} \sum_{i=1}^{K} p_{i,c}\Big)"
    paper = BACK_TO_BASICS_PAPER
    needs = (Need.PROBABILITIES,)

    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Return the cross-entropy at each of `ks`, shape (n_images, n_ks)."""
        neighbor_indices = reference.neighbors(outputs, ks[-1]).indices
        train_probabilities = reference.train.probabilities

        def compute_cross_entropies(block: slice) -> Array:
            probabilities = outputs.probabilities[block]
            cross_entropies = np.empty((len(ks), len(probabilities)))
            log_means = np.empty_like(probabilities)  # one buffer for every K
            for k_index, sums in enumerate(iter_running_sums(train_probabilities, neighbor_indices[block], ks)):
                np.divide(sums, ks[k_index], out=log_means)
                np.maximum(log_means, _MIN_PROBABILITY, out=log_means)
                np.log(log_means, out=log_means)
                cross_entropies[k_index] = -np.vecdot(probabilities, log_means)
            return cross_entropies.T

        return map_blocks(compute_cross_entropies, len(outputs), _BLOCK_SIZE)
