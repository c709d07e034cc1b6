"""Generalized entropy (GEN)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval

from oodscope.data.outputs import Outputs, Scores, compute_softmax
from oodscope.detectors.base import Detector, Need, Paper
from oodscope.detectors.logit.msp import compute_msp_score
from oodscope.detectors.logit.predictions import apply_to_logits
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class Gen(Detector):
    """A generalised entropy that gives weight to small departures from certainty."""

    name = "gen"
    formula = r"\frac{1}{C} \sum_c p_c^\gamma (1 - p_c)^\gamma"
    paper = Paper(
        "GEN: Pushing the Limits of Softmax-Based Out-of-Distribution Detection",
        "Liu, Lochman and Zach",
        2023,
        "CVPR",
    )
    needs = (Need.PROBABILITIES,)
    reads_train = False

    gamma: Annotated[float, Interval(gt=0, le=10)] = 0.1
    top: Annotated[int, Interval(ge=0)] = 0  # the number of most probable classes to include; 0 for all

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the generalized entropy of each image's class probabilities."""
        return apply_to_logits(self._compute_generalized_entropy, outputs)

    def _compute_generalized_entropy(self, logits: Array) -> Scores:
        probabilities = compute_softmax(logits)
        # For the predicted class, summing the other probabilities is more precise than subtracting from 1.
        complements = np.where(probabilities > 0.5, compute_msp_score(probabilities)[:, None], 1 - probabilities)
        terms = probabilities * complements
        if 0 < self.top < probabilities.shape[1]:
            top_classes = np.argpartition(probabilities, -self.top, axis=1)[:, -self.top :]
            terms = np.take_along_axis(terms, top_classes, axis=1)
        return np.mean(terms**self.gamma, axis=1)
