"""Mahalanobis++: the Mahalanobis distance on L2-normalized features."""

from dataclasses import dataclass

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Detector, DetectorState, Paper
from oodscope.detectors.reference import Reference
from oodscope.numerics.gaussian import SharedGaussian


@dataclass(frozen=True)
class MahalanobisPlus(Detector):
    """The Mahalanobis distance to the nearest class mean, with all features scaled to length one first."""

    name = "mahalanobis-plus"
    formula = r"\min_c (\hat z - \mu_c)^\top \Sigma^+ (\hat z - \mu_c)"
    paper = Paper("Mahalanobis++: Improving OOD Detection via Feature Normalization", "Müller and Hein", 2025)

    def fit(self, reference: Reference) -> DetectorState:
        """Fit the class means and their shared covariance to the L2-normalized features."""
        return SharedGaussian.fit(reference.train.unit, reference.train.labels).to_state()

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return each image's squared Mahalanobis distance to the nearest class mean."""
        return SharedGaussian.from_state(self.state).compute_nearest_class_distances(outputs.unit)
