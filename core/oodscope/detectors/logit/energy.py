"""The energy score (EBO), on which the activation-shaping detectors build."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Detector, Need, Paper
from oodscope.detectors.logit.predictions import apply_to_logits
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks


@dataclass(frozen=True)
class Energy(Detector):
    """The free energy of the logits: high when no class has a large logit."""

    name = "energy"
    formula = r"E(f) = -\log \sum_c e^{f_c}"
    paper = Paper("Energy-based Out-of-distribution Detection", "Liu et al.", 2020, "NeurIPS")
    needs = (Need.LOGITS,)
    reads_train = False

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the energy of each image's logits."""
        return apply_to_logits(compute_energy, outputs)


def compute_energy(logits: Array) -> Scores:
    """Return the negated log-sum-exp of each row of `logits`, shape (n_images,)."""
    max_logits = logits.max(axis=1)
    return -max_logits - np.log(np.exp(logits - max_logits[:, None]).sum(axis=1))


def compute_shaped_energy(shape_features: Callable[[Array], Array], reference: Reference, outputs: Outputs) -> Scores:
    """Return the energy of the classifier's logits after applying `shape_features` to the float64 features."""
    weight, bias = reference.head()

    def score_block(block: slice) -> Scores:
        shaped_features = shape_features(outputs.features[block].astype(np.float64))
        return compute_energy(shaped_features @ weight.T + bias)

    return map_blocks(score_block, len(outputs))
