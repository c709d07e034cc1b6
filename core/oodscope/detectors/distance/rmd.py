"""The relative Mahalanobis distance (RMD)."""

from dataclasses import dataclass

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Need, Paper
from oodscope.detectors.distance.mahalanobis import Mahalanobis
from oodscope.detectors.reference import Reference
from oodscope.numerics.gaussian import SharedGaussian


@dataclass(frozen=True)
class Rmd(Mahalanobis):
    """The Mahalanobis distance to the nearest class, minus the Mahalanobis distance to the entire training set."""

    name = "rmd"
    formula = r"\min_c (z - \mu_c)^\top \Sigma^+ (z - \mu_c) - (z - \mu_0)^\top \Sigma_0^+ (z - \mu_0)"
    paper = Paper(
        "A Simple Fix to Mahalanobis Distance for Improving Near-OOD Detection",
        "Ren et al.",
        2021,
        url="https://arxiv.org/abs/2106.09022",
    )
    needs = (Need.CLASSES,)

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return each image's squared distance to the nearest class minus that to the background Gaussian."""
        class_distances = super().score(reference, outputs)
        gaussian = SharedGaussian.from_state(self.state)
        return class_distances - gaussian.compute_background_distances(outputs.features)
