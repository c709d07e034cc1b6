"""The fast decision boundary detector (fDBD)."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Detector, DetectorState, Need, Paper, Traits
from oodscope.detectors.logit.predictions import apply_to_logits
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks


@dataclass(frozen=True)
class Fdbd(Detector):
    """How close the features are to the classifier's decision boundaries, relative to their distance from the mean."""

    name = "fdbd"
    formula = r"-\frac{1}{C - 1} \sum_{c \ne y} \frac{f_y - f_c}{\lVert w_y - w_c \rVert \, \lVert z - \bar z \rVert}"
    paper = Paper(
        "Fast Decision Boundary based Out-of-Distribution Detector",
        "Liu and Qin",
        2024,
        "ICML",
        url="https://arxiv.org/abs/2312.11536",
    )
    needs = (Need.LOGITS, Need.HEAD)
    traits = Traits(score_only_parameters=("centred", "group"))

    centred: bool = True  # if False, the distance is measured from the origin instead of the training mean

    def fit(self, reference: Reference) -> DetectorState:
        """Compute the pairwise distances between the classifier's weight vectors, and the mean training feature."""
        weight, _ = reference.head()
        squared_norms = np.square(weight).sum(axis=1)
        squared_distances = squared_norms[:, None] + squared_norms - 2 * weight @ weight.T
        # The floor keeps the diagonal positive, since `score` divides by it.
        min_squared_distance = 1e-24 * (squared_norms.max() or 1)
        weight_distances = np.sqrt(np.maximum(squared_distances, min_squared_distance))
        return {"apart": weight_distances, "mean": reference.train.features.mean(axis=0, dtype=np.float64)}

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the negated mean boundary distance of each image, divided by its distance from the mean."""
        weight_distances = self.state["apart"]  # ‖w_y − w_c‖, shape (n_classes, n_classes)
        origin = self.state["mean"] if self.centred else np.zeros(outputs.feature_dim)

        def sum_boundary_distances(logits: Array) -> Array:
            logit_gaps = logits.max(axis=1, keepdims=True) - logits
            return (logit_gaps / weight_distances[logits.argmax(axis=1)]).sum(axis=1)

        radii = map_blocks(lambda block: np.linalg.norm(outputs.features[block] - origin, axis=1), len(outputs))
        mean_boundary_distances = apply_to_logits(sum_boundary_distances, outputs) / (len(weight_distances) - 1)
        return -mean_boundary_distances / np.where(radii > 0, radii, 1e-8)
