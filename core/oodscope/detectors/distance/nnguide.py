"""Nearest neighbour guidance (NNGuide)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval

from oodscope.data.outputs import Outputs
from oodscope.detectors.base import Need, NeighborDetector, Paper
from oodscope.detectors.distance.running_sums import compute_running_means
from oodscope.detectors.logit.energy import compute_energy
from oodscope.detectors.logit.predictions import apply_to_logits
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array, build_lazy_array

MIN_BANK_SIZE = 200  # one batch in OpenOOD


@dataclass(frozen=True)
class NnGuide(NeighborDetector):
    """The energy, weighted by similarity to the most confident nearby training images."""

    name = "nnguide"
    formula = r"E(f) \cdot \frac{1}{K} \sum_{i=1}^{K} (\hat z \cdot \hat z_i)(-E(f_i))"
    paper = Paper(
        "Nearest Neighbor Guidance for Out-of-Distribution Detection",
        "Park, Jung and Teoh",
        2023,
        "ICCV",
        url="https://arxiv.org/abs/2309.14888",
    )
    needs = (Need.LOGITS,)

    share: Annotated[float, Interval(gt=0, le=1)] = 1.0  # the fraction of the training images in the searched bank

    def get_max_k(self, train_size: int, pool_size: int) -> int:
        """Return the size of the bank for a training set of `train_size` images."""
        return self._compute_bank_size(train_size)

    def sample_bank_indices(self, train_size: int) -> Array:
        """Return the bank's rows. They are drawn at random, because the first rows of a set are often one class."""
        indices = np.random.default_rng(0).choice(train_size, self._compute_bank_size(train_size), replace=False)
        return np.sort(indices)

    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Return the energy times the guidance term at each of `ks`, shape (n_images, n_ks)."""
        space = f"{self.name} {self.version} {self.share}"
        products = reference.find_largest_products(space, outputs, ks[-1], self._build_bank)
        return apply_to_logits(compute_energy, outputs)[:, None] * compute_running_means(products, ks)

    def _compute_bank_size(self, train_size: int) -> int:
        return min(train_size, max(round(self.share * train_size), MIN_BANK_SIZE))

    def _build_bank(self, train: Outputs) -> Array:
        """Return the bank's unit features, each scaled by its negated energy."""
        unit_features = train.unit
        confidences = -apply_to_logits(compute_energy, train).astype(np.float32)[:, None]
        indices = self.sample_bank_indices(len(train))
        return build_lazy_array(len(indices), lambda rows: unit_features[indices[rows]] * confidences[indices[rows]])
