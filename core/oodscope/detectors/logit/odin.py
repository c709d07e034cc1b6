"""ODIN: temperature scaling with an input perturbation."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval

from oodscope.data.outputs import Outputs, Scores, compute_softmax
from oodscope.detectors.base import Detector, Need, Paper
from oodscope.detectors.logit.msp import compute_msp_score
from oodscope.detectors.reference import Reference


@dataclass(frozen=True)
class Odin(Detector):
    """MSP at a high temperature, after a small change to the image that raises the classifier's confidence."""

    name = "odin"
    formula = (
        r"1 - \max_c \mathrm{softmax}(f(x + \varepsilon\,\mathrm{sign}\nabla_x \max \mathrm{softmax}(f(x)/T))/T)_c"
    )
    paper = Paper(
        "Enhancing the Reliability of Out-of-distribution Image Detection in Neural Networks",
        "Liang, Li and Srikant",
        2018,
        "ICLR",
        url="https://arxiv.org/abs/1706.02690",
    )
    needs = (Need.LIVE,)
    reads_train = False

    epsilon: Annotated[float, Interval(ge=0, le=1)] = 0.0014
    temperature: Annotated[float, Interval(gt=0, le=1e6)] = 1000.0

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the MSP score of each perturbed image at `temperature`."""
        assert outputs.hooks.compute_perturbed_logits is not None
        logits = outputs.hooks.compute_perturbed_logits(self.epsilon, self.temperature).astype(np.float64)
        return compute_msp_score(compute_softmax(logits / self.temperature))
