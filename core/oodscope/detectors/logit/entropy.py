"""The entropy of the softmax distribution."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, Scores, compute_softmax
from oodscope.detectors.base import Detector, Need
from oodscope.detectors.logit.msp import compute_msp_score
from oodscope.detectors.logit.predictions import apply_to_logits
from oodscope.detectors.papers import BACK_TO_BASICS_PAPER
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class Entropy(Detector):
    """How evenly the classifier spreads its probability over the classes."""

    name = "entropy"
    formula = r"-\sum_c p_c \log p_c"
    paper = BACK_TO_BASICS_PAPER
    needs = (Need.PROBABILITIES,)
    reads_train = False

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the entropy of each image's class probabilities."""
        return apply_to_logits(compute_entropy, outputs)


def compute_entropy(logits: Array) -> Scores:
    """Return the entropy of the softmax of each row of `logits`, shape (n_images,)."""
    # log p = (f − max f) + log max p. The last term is computed from the other classes' probabilities, for precision.
    probabilities = compute_softmax(logits)
    logit_gaps = logits.max(axis=1, keepdims=True) - logits
    return (probabilities * logit_gaps).sum(axis=1) - np.log1p(-compute_msp_score(probabilities))
