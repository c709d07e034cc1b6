"""SCALE: activation scaling without pruning."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Detector, Fraction, Need, Paper
from oodscope.detectors.logit.energy import compute_shaped_energy
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array

_MAX_EXPONENT = 500  # keeps the scale factor finite in float64


@dataclass(frozen=True)
class Scale(Detector):
    """The energy after scaling the features by exp(r), where r is their total divided by the sum of the largest."""

    name = "scale"
    formula = r"E(W z e^{r} + b), \quad r = \textstyle\sum z / \sum \text{largest } z"
    paper = Paper(
        "Scaling for Training Time and Post-hoc Out-of-distribution Detection Enhancement",
        "Xu et al.",
        2024,
        "ICLR",
        url="https://arxiv.org/abs/2310.00227",
    )
    needs = (Need.LOGITS, Need.HEAD, Need.NONNEGATIVE)
    reads_train = False

    kept: Fraction = 0.35  # the fraction of largest features that determine the scale factor

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the energy after scaling each image's features."""
        return compute_shaped_energy(self._scale_features, reference, outputs)

    def _scale_features(self, features: Array) -> Array:
        _, scale_factors = prune_and_compute_scale(features, self.kept)
        return features * scale_factors


def compute_top_fraction_mask(features: Array, kept_fraction: float) -> Array:
    """Return a mask of the largest `kept_fraction` of each row of `features`, with at least one entry per row."""
    feature_dim = features.shape[1]
    pruned_count = min(round(feature_dim * (1 - kept_fraction)), feature_dim - 1)
    kept_indices = np.argpartition(features, pruned_count, axis=1)[:, pruned_count:]
    is_kept = np.zeros(features.shape, bool)
    np.put_along_axis(is_kept, kept_indices, True, axis=1)
    return is_kept


def prune_and_compute_scale(features: Array, kept_fraction: float) -> tuple[Array, Array]:
    """Return `features` with all but the largest `kept_fraction` zeroed, and the factors exp(r), shape (n_rows, 1)."""
    pruned_features = features * compute_top_fraction_mask(features, kept_fraction)
    sum_ratios = features.sum(axis=1) / np.maximum(pruned_features.sum(axis=1), 1e-300)
    return pruned_features, np.exp(np.minimum(sum_ratios, _MAX_EXPONENT))[:, None]
