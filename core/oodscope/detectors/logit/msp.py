"""The maximum softmax probability (MSP) baseline."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, Scores, compute_softmax
from oodscope.detectors.base import Detector, Need, Paper
from oodscope.detectors.logit.predictions import apply_to_logits
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class Msp(Detector):
    """One minus the softmax probability of the predicted class."""

    name = "msp"
    formula = r"1 - \max_c p_c"
    paper = Paper(
        "A Baseline for Detecting Misclassified and Out-of-Distribution Examples in Neural Networks",
        "Hendrycks and Gimpel",
        2017,
        "ICLR",
        url="https://arxiv.org/abs/1610.02136",
    )
    needs = (Need.PROBABILITIES,)
    reads_train = False

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return one minus each image's largest class probability."""
        return apply_to_logits(lambda logits: compute_msp_score(compute_softmax(logits)), outputs)


def compute_msp_score(probabilities: Array) -> Scores:
    """Return 1 − max p per row as the sum of the other `probabilities`, which does not round to 0 as max p nears 1."""
    other_probabilities = probabilities.copy()
    other_probabilities[np.arange(len(probabilities)), probabilities.argmax(axis=1)] = 0
    return other_probabilities.sum(axis=1)
