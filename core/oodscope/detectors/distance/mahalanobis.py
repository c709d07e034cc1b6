"""The Mahalanobis distance score (MDS)."""

from dataclasses import dataclass

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Detector, DetectorState, Paper, Traits
from oodscope.detectors.caching import get_or_compute_measurement
from oodscope.detectors.reference import Reference
from oodscope.numerics.gaussian import SharedGaussian


@dataclass(frozen=True)
class Mahalanobis(Detector):
    """The distance to the nearest class mean, under one covariance for all classes."""

    name = "mahalanobis"
    formula = r"\min_c (z - \mu_c)^\top \Sigma^+ (z - \mu_c)"
    paper = Paper(
        "A Simple Unified Framework for Detecting Out-of-Distribution Samples and Adversarial Attacks",
        "Lee et al.",
        2018,
        "NeurIPS",
        url="https://arxiv.org/abs/1807.03888",
    )
    traits = Traits(uses_measurements=True)

    def fit(self, reference: Reference) -> DetectorState:
        """Fit the class means and their shared covariance."""
        return SharedGaussian.fit(reference.train.features, reference.train.labels).to_state()

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return each image's squared Mahalanobis distance to the nearest class mean."""
        gaussian = SharedGaussian.from_state(self.state)
        return get_or_compute_measurement(
            self,
            "distance",
            outputs,
            lambda part: {"distance": gaussian.compute_nearest_class_distances(part.features)},
        )
