"""Virtual-logit matching (ViM)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval

from oodscope.data.outputs import MAX_FEATURE_DIM, Outputs, Scores
from oodscope.detectors.base import Detector, DetectorState, Need, Paper
from oodscope.detectors.logit.energy import compute_energy
from oodscope.detectors.logit.predictions import apply_to_logits
from oodscope.detectors.reference import Reference
from oodscope.detectors.requirements import UnsuitableParameterError
from oodscope.numerics.gaussian import compute_second_moment
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks

# Relative to the largest eigenvalue. Below it, an eigenvalue is rounding error of float32 features.
RANK_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Vim(Detector):
    """The energy plus the scaled norm of the features' residual outside the training set's principal subspace."""

    name = "vim"
    formula = r"\alpha \lVert P^\perp (z - u) \rVert + E(f), \quad u = -W^+ b"
    paper = Paper(
        "ViM: Out-Of-Distribution with Virtual-logit Matching",
        "Wang et al.",
        2022,
        "CVPR",
        url="https://arxiv.org/abs/2203.10807",
    )
    needs = (Need.LOGITS, Need.HEAD)

    dim: Annotated[int, Interval(ge=0, le=MAX_FEATURE_DIM)] = 0  # of the principal subspace; 0 for automatic

    def fit(self, reference: Reference) -> DetectorState:
        """Compute the origin, the basis of the residual subspace, and the residual's weight alpha."""
        train = reference.train
        if self.dim >= train.feature_dim:
            raise UnsuitableParameterError(
                f'Detector "vim": dim is {self.dim}, but there are {train.feature_dim} features. Lower it.'
            )
        weight, bias = reference.head()
        # The rows of a softmax classifier often sum to zero but for float32 rounding, which must not count as rank.
        origin = -np.linalg.pinv(weight, rtol=1e-6) @ bias
        second_moment = compute_second_moment(lambda block: train.features[block] - origin, len(train))
        eigenvalues, eigenvectors = np.linalg.eigh(second_moment)
        rank = int(np.count_nonzero(eigenvalues > RANK_TOLERANCE * eigenvalues[-1]))
        principal_dimension = self._select_dimension(train, rank)
        residual_basis = np.ascontiguousarray(eigenvectors[:, : train.feature_dim - principal_dimension])
        # The mean is 0 only if every feature vector equals the origin.
        mean_residual = _compute_residual_norms(train, origin, residual_basis).mean() or 1
        alpha = apply_to_logits(lambda logits: logits.max(axis=1), train).mean() / mean_residual
        return {"origin": origin, "minor": residual_basis, "alpha": alpha}

    def _select_dimension(self, train: Outputs, rank: int) -> int:
        """Return the principal subspace's dimension. It must be below `rank`, or the training residuals would be 0."""
        if not self.dim:
            half_dim = train.feature_dim // 2
            return half_dim if half_dim < rank else rank // 2
        if self.dim >= rank:
            raise UnsuitableParameterError(
                f'Detector "vim": dim is {self.dim}, but the features of the {len(train):,} training images have '
                f"rank {rank}, which leaves no residual. Set dim below {rank}, or add training images."
            )
        return self.dim

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return each image's weighted residual norm plus its energy."""
        residuals = _compute_residual_norms(outputs, self.state["origin"], self.state["minor"])
        return self.state["alpha"] * residuals + apply_to_logits(compute_energy, outputs)


def _compute_residual_norms(outputs: Outputs, origin: Array, residual_basis: Array) -> Array:
    def compute_block(block: slice) -> Array:
        return np.linalg.norm((outputs.features[block] - origin) @ residual_basis, axis=1)

    return map_blocks(compute_block, len(outputs))
