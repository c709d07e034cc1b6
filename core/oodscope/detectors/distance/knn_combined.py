"""KNN Distance combined over trained features, frozen features and pixel statistics."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval

from oodscope.data.outputs import FROZEN_LAYER, PIXELS_LAYER, Outputs
from oodscope.detectors.base import DetectorState, Fraction, Need, Traits
from oodscope.detectors.caching import get_or_compute_measurement
from oodscope.detectors.distance.knn_distance import KnnDistance
from oodscope.detectors.distance.running_sums import compute_running_means
from oodscope.detectors.explanations import UNUSUAL_APPEARANCE_CAUSE
from oodscope.detectors.reference import Reference
from oodscope.numerics.neighbors import append_norm_column, find_euclidean_neighbors
from oodscope.runtime.lazy_array import Array

_PIXEL_NEIGHBOR_COUNT = 10
_MAX_CALIBRATION_IMAGES = 5000
# The standard deviation's floor for statistics that are constant in `train`, such as colour in greyscale images.
_MIN_STATISTIC_STD = 0.02
_MIN_DISTANCE_THRESHOLD = 0.1
_EXPLANATION_RATIO_THRESHOLD = 1.2


@dataclass(frozen=True)
class KnnCombined(KnnDistance):
    """KNN Distance on fitted and frozen features, raised for unusual brightness, colour or texture."""

    name = "knn-combined"
    formula = r"\text{knn}(z) + \text{knn}(z_{\text{frozen}}) + w \max(0, \log(d_{\text{pixels}} / d_q))"
    paper = None  # type: ignore[assignment]
    needs = (Need.PIXELS,)
    traits = Traits(score_only_parameters=("k", "group", "weight", "quantile"), uses_measurements=True)

    weight: Annotated[float, Interval(ge=0, le=100)] = 0.5
    quantile: Fraction = 0.95

    def fit(self, reference: Reference) -> DetectorState:
        """Standardize the training pixel statistics, and measure a sample's distances to its nearest neighbours."""
        statistics = reference.train.layers[PIXELS_LAYER]
        mean = statistics.mean(axis=0)
        std = np.maximum(statistics.std(axis=0), _MIN_STATISTIC_STD)
        bank = append_norm_column((statistics - mean) / std)
        sample_indices = np.random.default_rng(0).permutation(len(bank))[:_MAX_CALIBRATION_IMAGES]
        distances = find_euclidean_neighbors(bank[sample_indices, :-1], bank, _PIXEL_NEIGHBOR_COUNT + 1).distances
        # Each image's nearest neighbour is itself, which is skipped unless it is the only image.
        train_distances = distances[:, min(1, len(bank) - 1) :].mean(axis=1)
        return {"centre": mean, "scale": std, "known": bank, "usual": train_distances}

    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Return the combined score at each of `ks`, shape (n_images, n_ks)."""
        scores = super().sweep(reference, outputs, ks)
        # A trained head discards whatever does not separate the training classes, but the frozen features keep it.
        if FROZEN_LAYER in reference.train.layers:
            scores += compute_running_means(reference.neighbors(outputs, ks[-1], FROZEN_LAYER).distances, ks)
        appearance_scores = np.log(np.maximum(self._compute_pixel_ratios(outputs), 1))
        return scores + self.weight * appearance_scores[:, None]

    def list_score_causes(self, reference: Reference, pool: Outputs, index: int, id_count: int) -> list[str]:
        """Return the appearance cause if the pixel statistics of row `index` of `pool` raised its score."""
        ratio = self._compute_pixel_ratios(Outputs.join((pool, np.array([index]))))[0]
        return [UNUSUAL_APPEARANCE_CAUSE] if ratio > _EXPLANATION_RATIO_THRESHOLD else []

    def _compute_pixel_ratios(self, outputs: Outputs) -> Array:
        """Return each image's neighbour distance in pixel statistics, divided by that distance's training quantile."""
        bank = self.state["known"]
        train_distances = self.state["usual"]

        def measure_distances(part: Outputs) -> DetectorState:
            queries = (part.layers[PIXELS_LAYER] - self.state["centre"]) / self.state["scale"]
            return {"distance": find_euclidean_neighbors(queries, bank, _PIXEL_NEIGHBOR_COUNT).distances.mean(axis=1)}

        threshold = max(np.quantile(train_distances, self.quantile), _MIN_DISTANCE_THRESHOLD)
        return get_or_compute_measurement(self, "distance", outputs, measure_distances) / threshold
