"""1D Typicality, as its paper defines it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from oodscope.data.outputs import Outputs
from oodscope.detectors.base import Count, Need, NeighborDetector
from oodscope.detectors.distance.class_gaussians import ClassGaussianDetector
from oodscope.detectors.distance.running_sums import iter_running_sums
from oodscope.detectors.explanations import TypicalityTerms
from oodscope.detectors.papers import TYPICALITY_PAPER
from oodscope.detectors.reference import Reference
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import run_on_blocks

_BLOCK_SIZE = 512


@dataclass(frozen=True)
class Typicality(ClassGaussianDetector, NeighborDetector):
    """1D Typicality: how unusual the image and its nearest pool images are for their closest class, axis by axis."""

    name = "typicality"
    formula = r"\min_c \sum_d \sum_{j \in \text{group}} \mathrm{dev}_j(d, c)^2"
    paper = TYPICALITY_PAPER
    needs = (Need.POOL,)

    dimensions: Count = 128

    def compute_typicality_terms(self, reference: Reference, pool: Outputs, index: int) -> TypicalityTerms:
        """Return the terms of the score of row `index` of `pool`."""
        member_indices = reference.find_pool_groups(pool, self.k)[index]
        return self._compute_group_terms(reference, pool, member_indices, is_averaged=False)

    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Return each group's smallest sum of squared deviations at each of `ks`, shape (n_images, n_ks)."""
        groups = reference.find_pool_groups(outputs, ks[-1])
        min_costs = np.full((len(ks), len(outputs)), np.inf)

        def update_min_costs(class_costs: Array, block: slice) -> None:
            running_sums = iter_running_sums(class_costs, groups[block], ks, np.float64)
            for min_costs_at_k, group_costs in zip(min_costs[:, block], running_sums, strict=True):
                np.minimum(min_costs_at_k, group_costs.min(axis=1), out=min_costs_at_k)

        for _, class_costs in self.iter_class_tables(outputs, "cost"):
            run_on_blocks(partial(update_min_costs, class_costs), len(outputs), _BLOCK_SIZE)
        return min_costs.T
