"""1D Typicality, as its reference implementation computes it."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from oodscope.data.outputs import Outputs
from oodscope.detectors.base import Count, Need, NeighborDetector
from oodscope.detectors.distance.class_gaussians import ClassGaussianDetector
from oodscope.detectors.distance.running_sums import iter_running_sums
from oodscope.detectors.explanations import TypicalityTerms
from oodscope.detectors.papers import TYPICALITY_PAPER
from oodscope.detectors.reference import Reference
from oodscope.numerics.gaussian import ClassGaussians, group_indices_by_class
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks, map_in_parallel, split_into_blocks

_BOUND_TOLERANCE = 1.001  # allows for rounding error when a lower bound is compared with a cost


@dataclass(frozen=True)
class TypicalityMean(ClassGaussianDetector, NeighborDetector):
    """1D Typicality as its authors' code computes it: deviations are averaged over the group before squaring."""

    name = "typicality-mean"
    formula = r"\min_c \sum_d \Big(\frac{1}{K} \sum_{j \in \text{group}} \mathrm{dev}_j(d, c)\Big)^2"
    paper = TYPICALITY_PAPER
    needs = (Need.POOL,)

    dimensions: Count = 128

    def compute_typicality_terms(self, reference: Reference, pool: Outputs, index: int) -> TypicalityTerms:
        """Return the terms of the score of row `index` of `pool`."""
        member_indices = reference.find_pool_groups(pool, self.k)[index]
        return self._compute_group_terms(reference, pool, member_indices, is_averaged=True)

    def sweep(self, reference: Reference, outputs: Outputs, ks: Array) -> Array:
        """Return each group's smallest squared mean deviation at each of `ks`, shape (n_images, n_ks).

        A group is an image and its K - 1 nearest pool neighbours. Its cost for a class is the squared norm of its
        summed deviations. The cost is computed only for the classes that a lower bound does not exclude: a vector's
        norm is at least its projection onto any line, which needs only one number per image and class.
        """
        gaussians = self.gaussians
        points = self.project_features(outputs)
        groups = reference.find_pool_groups(outputs, ks[-1])
        min_costs = np.full((len(groups), len(ks)), np.inf, np.float32)
        min_costs_lock = threading.Lock()

        def update_min_costs(task: tuple[int, Array]) -> None:
            class_index, rows = task
            for block_rows, costs in _iter_group_costs(gaussians, class_index, points, groups, rows, ks):
                with min_costs_lock:
                    min_costs[block_rows] = np.minimum(min_costs[block_rows], costs)

        def find_candidates(projections: Array, block: slice) -> Array:
            """Return a mask, shape (n_rows, n_classes), of the classes whose bound is below the best cost at some K."""
            max_norms = np.sqrt(_BOUND_TOLERANCE * min_costs[block])
            lower_bounds = iter_running_sums(projections, groups[block], ks)
            masks = (bounds < max_norms[:, [k_index]] for k_index, bounds in enumerate(lower_bounds))
            return reduce(np.logical_or, masks)

        # Evaluating each image's most promising class first makes the bound reject most other classes.
        initial_classes = _select_initial_classes(self.iter_class_tables(outputs, "along"), len(points))
        class_indices, rows_by_class = group_indices_by_class(initial_classes, len(initial_classes))
        list(map_in_parallel(update_min_costs, zip(class_indices, rows_by_class, strict=True)))

        for class_block, projections in self.iter_class_tables(outputs, "along"):
            is_candidate = map_blocks(partial(find_candidates, projections.astype(np.float32)), len(groups), 512)
            is_candidate &= initial_classes[:, None] != np.arange(class_block.start, class_block.stop)
            tasks = (
                (class_index, np.flatnonzero(row_mask))
                for class_index, row_mask in enumerate(is_candidate.T, class_block.start)
                if row_mask.any()
            )
            list(map_in_parallel(update_min_costs, tasks))
        return np.divide(min_costs, np.square(ks), out=min_costs)


def _iter_group_costs(
    gaussians: ClassGaussians, class_index: int, points: Array, groups: Array, rows: Array, ks: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of `rows` with the squared norm of their groups' summed deviations, shape (n_block_rows, n_ks)."""
    is_member = np.zeros(len(points), bool)
    for block in split_into_blocks(len(rows), 4096):
        is_member[groups[rows[block]]] = True
    member_indices = np.flatnonzero(is_member)
    deviations = np.empty((len(member_indices), points.shape[1]), np.float32)
    for block in split_into_blocks(len(member_indices), 1024):
        axis_distances = gaussians.compute_axis_distances(points[member_indices[block]], class_index)
        deviations[block] = gaussians.compute_deviations(axis_distances, class_index)

    deviation_rows = is_member.cumsum(dtype=np.int32) - 1  # each member's row in `deviations`, by pool index
    for block in split_into_blocks(len(rows), 1024):
        running_sums = iter_running_sums(deviations, deviation_rows[groups[rows[block]]], ks)
        yield rows[block], np.column_stack([np.vecdot(sums, sums) for sums in running_sums])


def _select_initial_classes(projection_blocks: Iterable[tuple[slice, Array]], image_count: int) -> Array:
    """Return the index of the class with the smallest lower bound for each image."""
    block_minima = []
    block_classes = []
    for class_block, projections in projection_blocks:
        block_minima.append(projections.min(axis=1))
        block_classes.append(class_block.start + projections.argmin(axis=1))
    best_blocks = np.argmin(block_minima, axis=0)
    return np.array(block_classes)[best_blocks, np.arange(image_count)]
