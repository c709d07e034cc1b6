"""Maximum concept matching (MCM)."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from oodscope.data.outputs import Outputs, Scores, compute_softmax, normalize_rows
from oodscope.detectors.base import Detector, Need, Paper
from oodscope.detectors.logit.msp import compute_msp_score
from oodscope.detectors.reference import Reference
from oodscope.runtime.parallel import map_blocks


@dataclass(frozen=True)
class Mcm(Detector):
    """One minus the maximum softmax of the image's cosine similarities to the class names."""

    name = "mcm"
    formula = r"1 - \max_c \mathrm{softmax}(\hat z \cdot \hat t / T)_c"
    paper = Paper(
        "Delving into Out-of-Distribution Detection with Vision-Language Representations",
        "Ming et al.",
        2022,
        "NeurIPS",
        url="https://arxiv.org/abs/2211.13445",
    )
    needs = (Need.WORDS, Need.LOGITS)
    reads_train = False

    temperature: Annotated[float, Interval(gt=0, le=1e6)] = 1.0

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the MSP score of each image's cosine similarities to the class embeddings."""
        weight, _ = reference.head()
        scaled_embeddings = normalize_rows(weight).astype(float) / self.temperature

        def score_block(block: slice) -> Scores:
            return compute_msp_score(compute_softmax(outputs.unit[block] @ scaled_embeddings.T))

        return map_blocks(score_block, len(outputs))
