"""NegLabel: zero-shot detection with negative labels."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval

from oodscope.data.outputs import Outputs, Scores, normalize_rows
from oodscope.detectors.base import Detector, DetectorState, Need, Paper, Traits
from oodscope.detectors.logit.energy import compute_energy
from oodscope.detectors.reference import Reference
from oodscope.runtime.parallel import map_blocks

_GROUP_LABEL_COUNT = 100  # negative labels per softmax; the score is the mean over these groups
_SIMILARITY_QUANTILE = 0.95  # of a label's similarities to the classes, as a robust maximum


@dataclass(frozen=True)
class NegLabel(Detector):
    """The probability mass of the negative labels in a softmax over the class names and the negative labels.

    Negative labels are words that are dissimilar to every class name.
    """

    name = "neglabel"
    formula = r"\frac{\sum_w e^{s_w}}{\sum_w e^{s_w} + \sum_c e^{s_c}}, \quad s = \hat z \cdot \hat t / T"
    paper = Paper("Negative Label Guided OOD Detection with Pretrained Vision-Language Models", "Jiang et al.", 2024)
    needs = (Need.WORDS,)
    reads_train = False
    traits = Traits(score_only_parameters=("temperature", "group"))

    words: Annotated[int, Interval(ge=1)] = 3000  # the maximum number of negative labels
    temperature: Annotated[float, Interval(gt=0, le=1e6)] = 0.01

    def fit(self, reference: Reference) -> DetectorState:
        """Select the embeddings of the negative labels that are least similar to the classes, in random order."""
        assert reference.train.hooks.embed_negative_labels
        candidates = reference.train.hooks.embed_negative_labels()
        weight, _ = reference.head()
        class_embeddings = normalize_rows(weight)

        def compute_similarities(block: slice) -> Scores:
            return np.quantile(candidates[block] @ class_embeddings.T, _SIMILARITY_QUANTILE, axis=1)

        similarities = map_blocks(compute_similarities, len(candidates))
        selected_indices = np.argsort(similarities, kind="stable")[: self.words]
        return {"words": candidates[np.random.default_rng(0).permutation(selected_indices)]}

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the softmax mass of the negative labels, averaged over the groups of labels."""
        from scipy.special import expit

        weight, _ = reference.head()
        class_embeddings = normalize_rows(weight)
        negative_embeddings = self.state["words"]
        label_groups = np.array_split(negative_embeddings, max(1, len(negative_embeddings) // _GROUP_LABEL_COUNT))

        def score_block(block: slice) -> Scores:
            scaled_features = outputs.unit[block].astype(float) / self.temperature
            class_energy = compute_energy(scaled_features @ class_embeddings.T)
            group_energies = [compute_energy(scaled_features @ group.T) for group in label_groups]
            return np.mean([expit(class_energy - group_energy) for group_energy in group_energies], axis=0)

        return map_blocks(score_block, len(outputs))
