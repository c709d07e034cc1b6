"""The maximum logit score (MLS)."""

from dataclasses import dataclass

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Detector, Need
from oodscope.detectors.logit.predictions import apply_to_logits
from oodscope.detectors.papers import SCALING_OOD_PAPER
from oodscope.detectors.reference import Reference


@dataclass(frozen=True)
class MaxLogit(Detector):
    """The largest logit, negated."""

    name = "max-logit"
    formula = r"-\max_c f_c"
    paper = SCALING_OOD_PAPER
    needs = (Need.LOGITS,)
    reads_train = False

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return each image's negated largest logit."""
        return apply_to_logits(lambda logits: -logits.max(axis=1), outputs)
