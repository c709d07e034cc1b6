"""The per-class Gaussian fit and the measurements that `ssd-plus`, `typicality` and `typicality-mean` share."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from oodscope.data.outputs import Outputs
from oodscope.detectors.base import Detector, DetectorState, Traits
from oodscope.detectors.caching import get_or_compute_measurement
from oodscope.detectors.explanations import TypicalityTerms
from oodscope.detectors.reference import Reference
from oodscope.numerics.gaussian import ClassGaussians
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import split_into_blocks

CLASS_BLOCK_SIZE = 128  # classes per cached table


class ClassGaussianDetector(Detector):
    """Base class of detectors that fit one Gaussian per class in `dimensions` principal components."""

    traits = Traits(uses_measurements=True)
    dimensions: int

    def fit(self, reference: Reference) -> DetectorState:
        """Fit the Gaussians to the L2-normalized training features."""
        return ClassGaussians.fit(reference.train.unit, reference.train.labels, self.dimensions).to_state()

    @property
    def gaussians(self) -> ClassGaussians:
        """The fitted Gaussians."""
        return ClassGaussians.from_state(self.state)

    def project_features(self, outputs: Outputs) -> Array:
        """Return the unit features of `outputs` projected onto the principal axes, shape (n_images, n_axes)."""
        return get_or_compute_measurement(
            self, "points", outputs, lambda part: {"points": self.gaussians.project(part.unit)}
        )

    def iter_class_tables(self, outputs: Outputs, name: str) -> Iterator[tuple[slice, Array]]:
        """Yield each block of classes with its array `name` from `ClassGaussians.compute_class_tables`."""

        def compute_tables(class_block: slice, part: Outputs) -> dict[str, Array]:
            return self.gaussians.compute_class_tables(self.project_features(part), class_block)

        for class_block in split_into_blocks(len(self.gaussians.classes), CLASS_BLOCK_SIZE):
            entry_name = f"classes {class_block.start}:{class_block.stop}"
            table = get_or_compute_measurement(self, name, outputs, partial(compute_tables, class_block), entry_name)
            yield class_block, table

    def _compute_group_terms(
        self, reference: Reference, pool: Outputs, member_indices: Array, is_averaged: bool
    ) -> TypicalityTerms:
        """Return the deviations of rows `member_indices` of `pool` from the class that is closest to them as a group.

        With `is_averaged`, deviations are averaged over the group before squaring when that class is selected.
        """
        gaussians = self.gaussians
        class_count = len(gaussians.classes)

        def compute_deviations(points: Array, class_index: int) -> Array:
            return gaussians.compute_deviations(gaussians.compute_axis_distances(points, class_index), class_index)

        group_points = gaussians.project(pool.unit[member_indices])
        # Shape (n_classes, n_members, n_axes).
        deviations = np.array([compute_deviations(group_points, class_index) for class_index in range(class_count)])
        terms = deviations.mean(axis=1, keepdims=True) if is_averaged else deviations
        closest_index = int(np.square(terms).sum(axis=(1, 2)).argmin())
        closest_class = gaussians.classes[closest_index]
        train_rows = reference.train.labels == closest_class if class_count > 1 else slice(None)
        train_deviations = compute_deviations(gaussians.project(reference.train.unit[train_rows]), closest_index)
        return TypicalityTerms(str(closest_class), member_indices, deviations[closest_index], train_deviations)
