"""KL matching (KLM)."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, Scores, compute_softmax
from oodscope.detectors.base import Detector, DetectorState, FitOn, Need
from oodscope.detectors.logit.entropy import compute_entropy
from oodscope.detectors.logit.predictions import apply_to_logits, predict_class_indices
from oodscope.detectors.papers import SCALING_OOD_PAPER
from oodscope.detectors.reference import Reference
from oodscope.numerics.gaussian import compute_class_means, group_indices_by_class
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class KlMatching(Detector):
    """How far the class probabilities are from those typical of any predicted class."""

    name = "kl-matching"
    formula = r"\min_c \mathrm{KL}(p \,\Vert\, \bar p_c)"
    paper = SCALING_OOD_PAPER
    needs = (Need.PROBABILITIES,)

    fit_on: FitOn = "train"

    def fit(self, reference: Reference) -> DetectorState:
        """Compute the log of the mean probability vector of each predicted class."""
        train = reference.train
        _, indices_by_class = group_indices_by_class(predict_class_indices(train), len(train))
        templates = compute_class_means(train.probabilities, indices_by_class)
        return {"log_templates": np.log(np.maximum(templates, np.finfo(float).tiny))}

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return each image's smallest KL divergence from a class template."""
        log_templates = self.state["log_templates"]  # shape (n_predicted_classes, n_classes)

        def compute_min_divergence(logits: Array) -> Scores:
            min_cross_entropy = -(compute_softmax(logits) @ log_templates.T).max(axis=1)
            return min_cross_entropy - compute_entropy(logits)

        return apply_to_logits(compute_min_divergence, outputs)
