"""Rectified activations (ReAct)."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Detector, DetectorState, FitOn, Fraction, Need, Paper
from oodscope.detectors.logit.energy import compute_shaped_energy
from oodscope.detectors.reference import Reference

_MAX_ACTIVATION_COUNT = 2**27  # above this, the quantile is estimated from a sample of images


@dataclass(frozen=True)
class React(Detector):
    """The energy after clipping unusually large features."""

    name = "react"
    formula = r"E(W \min(z, t) + b)"
    paper = Paper(
        "ReAct: Out-of-distribution Detection With Rectified Activations",
        "Sun, Guo and Li",
        2021,
        "NeurIPS",
        url="https://arxiv.org/abs/2111.12797",
    )
    needs = (Need.LOGITS, Need.HEAD)

    quantile: Fraction = 0.9
    fit_on: FitOn = "train"

    def fit(self, reference: Reference) -> DetectorState:
        """Compute the clipping threshold as the `quantile` of all training activations."""
        features = reference.train.features
        max_image_count = _MAX_ACTIVATION_COUNT // features.shape[1]
        if len(features) > max_image_count:
            sample_indices = np.random.default_rng(0).choice(len(features), max_image_count, replace=False)
            features = features[np.sort(sample_indices)]
        return {"ceiling": np.quantile(features, self.quantile)}

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the energy after clipping each image's features at the threshold."""
        return compute_shaped_energy(lambda features: np.minimum(features, self.state["ceiling"]), reference, outputs)
