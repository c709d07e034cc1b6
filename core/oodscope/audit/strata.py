"""Mondrian conformal p-values, stratified by training class size, since large and small classes score differently."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, normalize_rows
from oodscope.numerics.gaussian import compute_class_means, group_indices_by_class
from oodscope.numerics.metrics import p_values
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks

MIN_IMBALANCE_RATIO = 10  # classes are stratified if the largest is at least this many times the smallest
STRATUM_SIZE_RATIO = 4  # the largest ratio of class sizes within one stratum


@dataclass(frozen=True)
class ClassSizeStrata:
    """Assigns images to strata of similarly sized training classes.

    Attributes:
        class_means: Unit-length mean of each training class, shape (n_classes, n_features).
        class_strata: Stratum of each class, shape (n_classes,). Both arrays are empty for balanced classes,
            which form a single stratum.
    """

    class_means: Array
    class_strata: Array

    @classmethod
    def fit(cls, train: Outputs) -> ClassSizeStrata:
        """Stratify the classes of `train` by the logarithm of their size."""
        _, indices_by_class = group_indices_by_class(train.labels, len(train))
        class_sizes = np.array([len(indices) for indices in indices_by_class])
        if class_sizes.max() < MIN_IMBALANCE_RATIO * class_sizes.min():
            return cls(np.empty(0), np.empty(0))
        log_size_ratios = np.log2(class_sizes / class_sizes.min())
        class_strata = (log_size_ratios // np.log2(STRATUM_SIZE_RATIO)).astype(np.uint8)
        class_means = compute_class_means(train.unit, indices_by_class)
        return cls(normalize_rows(class_means), class_strata)

    def to_state(self) -> dict[str, Array]:
        """Return the arrays under the keys that saved guards use, which must not change."""
        return {"means": self.class_means, "bands": self.class_strata}

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> ClassSizeStrata:
        """Restore the strata from the `state` that `to_state` returned."""
        return cls(state["means"], state["bands"])

    def assign_strata(self, outputs: Outputs) -> Array:
        """Return the stratum of the nearest class mean for each image of `outputs`, shape (n_images,).

        Class means are used because a large class would contain the nearest neighbours of most images.
        """
        if not len(self.class_strata):
            return np.zeros(len(outputs), np.uint8)
        unit_features = outputs.unit
        nearest_classes = map_blocks(
            lambda block: (unit_features[block] @ self.class_means.T).argmax(axis=1), len(outputs)
        )
        return self.class_strata[nearest_classes]


def compute_stratified_p_values(
    scores: Array, strata: Array, id_scores: Array, id_strata: Array, min_stratum_size: float
) -> tuple[Array, Array]:
    """Return the conformal p-value of each score within its stratum, and the calibration count of that stratum.

    Adjacent strata are merged until each contains at least `min_stratum_size` of the `id_scores`. Both results have
    the shape of `scores`, (n_images,).
    """
    id_counts = np.bincount(id_strata, minlength=int(strata.max()) + 1)
    stratum_mapping = _merge_small_strata(id_counts, min_stratum_size)
    merged_strata = stratum_mapping[strata]
    merged_id_strata = stratum_mapping[id_strata]
    stratified_p_values = np.empty(len(scores))
    for stratum in np.unique(merged_strata):
        is_member = merged_strata == stratum
        stratified_p_values[is_member] = p_values(scores[is_member], id_scores[merged_id_strata == stratum])
    return stratified_p_values, np.bincount(merged_id_strata)[merged_strata]


def _merge_small_strata(id_counts: Array, min_stratum_size: float) -> Array:
    """Return the merged stratum of each stratum, given the number of ID images in each."""
    stratum_mapping = np.zeros(len(id_counts), int)
    merged_stratum = 0
    merged_count = 0
    for stratum, id_count in enumerate(id_counts.tolist()):
        stratum_mapping[stratum] = merged_stratum
        merged_count += id_count
        remaining_count = id_counts[stratum + 1 :].sum()
        if merged_count >= min_stratum_size and remaining_count >= min_stratum_size:
            merged_stratum += 1
            merged_count = 0
    return stratum_mapping
