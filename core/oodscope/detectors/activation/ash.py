"""Activation shaping (ASH)."""

from dataclasses import dataclass
from typing import Literal

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.activation.scale import compute_top_fraction_mask, prune_and_compute_scale
from oodscope.detectors.base import Detector, Fraction, Need, Paper
from oodscope.detectors.grid import list_candidates
from oodscope.detectors.logit.energy import compute_shaped_energy
from oodscope.detectors.reference import Reference
from oodscope.detectors.requirements import get_needs
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class Ash(Detector):
    """The energy after zeroing all but the largest features and scaling those up."""

    name = "ash"
    formula = r"E(W z_{\text{largest}} e^{r} + b), \quad r = \textstyle\sum z / \sum \text{largest } z"
    paper = Paper(
        "Extremely Simple Activation Shaping for Out-of-Distribution Detection", "Djurisic et al.", 2023, "ICLR"
    )
    needs = (Need.LOGITS, Need.HEAD, Need.NONNEGATIVE)
    reads_train = False

    kept: Fraction = 0.35  # the fraction of features that are not zeroed
    # The kept features are scaled (s), set to equal parts of the sum of all features (b), or unchanged (p).
    variant: Literal["s", "b", "p"] = "s"

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the energy after pruning and rescaling each image's features."""
        return compute_shaped_energy(self._shape_features, reference, outputs)

    def _shape_features(self, features: Array) -> Array:
        if self.variant == "s":
            pruned_features, scale_factors = prune_and_compute_scale(features, self.kept)
            return pruned_features * scale_factors
        is_kept = compute_top_fraction_mask(features, self.kept)
        if self.variant == "p":
            return is_kept * features
        kept_count = is_kept[0].sum()
        return is_kept * (features.sum(axis=1, keepdims=True) / kept_count)


@get_needs.register(Ash)
def _get_ash_needs(detector: Ash) -> tuple[Need, ...]:
    """Require non-negative features only for variant "s", whose ratio of sums is meaningless otherwise."""
    if any(candidate.variant == "s" for candidate in list_candidates(detector)):
        return detector.needs
    return tuple(need for need in detector.needs if need is not Need.NONNEGATIVE)
