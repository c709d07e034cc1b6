"""SSD+: the Mahalanobis distance with one covariance per class."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Count
from oodscope.detectors.distance.class_gaussians import ClassGaussianDetector
from oodscope.detectors.papers import TYPICALITY_PAPER
from oodscope.detectors.reference import Reference


@dataclass(frozen=True)
class SsdPlus(ClassGaussianDetector):
    """The Mahalanobis distance to the nearest class, with a Gaussian of its own for each class."""

    name = "ssd-plus"
    formula = r"\min_c \sum_d (\nu_{d,c}^\top (\hat z - \mu_c))^2 / \lambda_{d,c}"
    paper = TYPICALITY_PAPER

    dimensions: Count = 128

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return each image's squared Mahalanobis distance to the nearest class."""
        block_distances = [distances for _, distances in self.iter_class_tables(outputs, "distance")]
        return np.array(block_distances).min(axis=0)
