"""The default inductive detector: a weighted sum of score components, standardized by cross-validation."""

import math
from dataclasses import dataclass

import numpy as np

from oodscope.cache.keys import CacheKey
from oodscope.data.outputs import FROZEN_LAYER, Outputs, Scores
from oodscope.detectors.base import Detector, DetectorState, Traits
from oodscope.detectors.caching import get_or_compute_measurement, get_state_key
from oodscope.detectors.explanations import UNUSUAL_APPEARANCE_CAUSE
from oodscope.detectors.fused.components import (
    APPEARANCE_COMPONENTS,
    BETWEEN_CLASS_COMPONENT,
    CLASS_COMPONENT,
    HEAD_COMPONENT,
    LAYER_COMPONENT,
    NEIGHBOR_COMPONENT,
    NEIGHBOR_COUNT,
    FeatureSpaces,
    compute_log_components,
    concatenate_normalized_layers,
)
from oodscope.detectors.outputs_cache import memoize_array
from oodscope.detectors.reference import Reference
from oodscope.numerics.neighbors import NeighborGraph, find_nearest_neighbors
from oodscope.numerics.neighbors.near_duplicates import find_near_duplicate_groups, ungroup_single_group_classes
from oodscope.runtime.lazy_array import Array, concatenate_lazily
from oodscope.runtime.parallel import map_blocks, map_in_parallel, split_into_blocks

# Up to this training set size, near duplicates are kept in one fold. Otherwise, a held-out image's near duplicate in
# another fold would make its distances too small.
MAX_NEAR_DUPLICATE_SEARCH_IMAGES = 5000
_FOLD_COUNT = 5
# Folds are evaluated until this many near-duplicate groups have been held out, if `train` has that many.
_MIN_HELD_OUT_GROUP_COUNT = 200
_MAX_FOLD_GROUP_COUNT = 1000
# The standard deviation's floor for a log component that is almost constant in `train`.
_MIN_COMPONENT_STD = 0.05
# The standard deviation's floor in `standardize_by_id_set`.
_MIN_ID_STD = 0.5
# The class components have full weight if the class means span at least this many dimensions.
_FULL_WEIGHT_CLASS_AXIS_COUNT = 3
# Appearance z-scores contribute only above this threshold: novel classes usually have ID-like pixel statistics, and
# some ID images do not.
_APPEARANCE_Z_THRESHOLD = 3
# With enough images, a trained head separates many classes better than whitening does. The head component's weight
# rises linearly from 0 to its maximum over each of these ranges.
_HEAD_CLASS_COUNT_RANGE = (20, 100)
_HEAD_TRAIN_SIZE_RANGE = (2000, 10_000)
_MAX_HEAD_WEIGHT = 3
# The standard deviation's floor for the head component, which varies less on the head's training images than on others.
_MIN_HEAD_STD = 0.6

# An explanation names a component whose z-score exceeds its threshold.
EXPLANATION_Z_THRESHOLD = 1.5
_APPEARANCE_EXPLANATION_Z_THRESHOLD = 2
_SLIGHTLY_UNUSUAL_SCORE = 0.5


@dataclass(frozen=True)
class Fused(Detector):
    """How far an image is from its training neighbours and from every class, in the last and inner layers.

    Each distance is in standard deviations of training images that were held out, so an ID image scores about 0.
    """

    name = "fused"
    formula = (
        r"\frac{z_{\text{neighbours}} + z_{\text{layers}} + z_{\text{classes}} + z_{\text{between}}"
        r" + h\, z_{\text{head}}}{s} + \max(0, z_{\text{early}} - 3, z_{\text{pixels}} - 3)"
    )
    traits = Traits(uses_measurements=True, searches_train=True)

    def fit(self, reference: Reference) -> DetectorState:
        """Fit the whitened spaces, and each component's mean, standard deviation and weight."""
        train = reference.train
        row_order = _shuffle_by_content(train)
        spaces = FeatureSpaces.fit(train, row_order)
        classes = np.unique([""] if train.labels is None else train.labels).astype(str)
        head_fraction = _compute_head_fraction(train, len(classes))

        _, log_components = _cross_validate_components(train, row_order, spaces.layer_names, use_head=head_fraction > 0)
        component_stds = np.maximum(log_components.std(axis=0), _MIN_COMPONENT_STD)
        component_stds[HEAD_COMPONENT] = max(component_stds[HEAD_COMPONENT], _MIN_HEAD_STD)
        # Two class means span only a line, on which an outlier is as likely as not to project near one of them.
        class_weight = min(1, spaces.all_layers.class_axes.shape[1] / _FULL_WEIGHT_CLASS_AXIS_COUNT)
        weights = np.array([1, 1, class_weight, class_weight, 0, 0, _MAX_HEAD_WEIGHT * head_fraction])
        weights /= max((log_components / component_stds @ weights).std(), 1)
        return {
            **spaces.to_state(),
            "centre": log_components.mean(axis=0),
            "scale": component_stds,
            "weights": weights,
            # The appearance threshold. A head is insensitive to appearance, so its weight lowers the threshold.
            "odd look": _APPEARANCE_Z_THRESHOLD - head_fraction,
            "classes": classes,
        }

    def score(self, reference: Reference, outputs: Outputs) -> Scores:
        """Return the combined component z-scores of `outputs`."""
        return self._combine_components(self.compute_components(reference, outputs))

    @property
    def spaces(self) -> FeatureSpaces:
        """The fitted whitened spaces."""
        return FeatureSpaces.from_state(self.state)

    @property
    def space_key(self) -> CacheKey:
        """The key that identifies the search vectors of this fit in the cache."""
        return get_state_key(self)

    def compute_components(self, reference: Reference, outputs: Outputs) -> Array:
        """Return the z-score of each component, shape (n_images, 7)."""
        class_components = get_or_compute_measurement(
            self, "components", outputs, lambda part: {"components": self.spaces.compute_class_components(part)}
        )
        head_graph = reference.neighbors(outputs, NEIGHBOR_COUNT) if self._uses_head else None
        train_graph = self.find_train_neighbors(reference, outputs)
        return self._standardize_components(compute_log_components(train_graph, class_components, head_graph))

    def find_train_neighbors(self, reference: Reference, outputs: Outputs) -> NeighborGraph:
        """Return the nearest training images of `outputs` in the whitened last layer."""
        return reference.search(self.space_key, outputs, NEIGHBOR_COUNT, self.spaces.compute_search_vectors)

    def cross_validate(self, train: Outputs) -> dict[str, Array]:
        """Return the `rows` of `train` that `fit` held out for calibration, and their held-out `scores`."""
        row_order = _shuffle_by_content(train)
        rows, log_components = _cross_validate_components(train, row_order, self.spaces.layer_names, self._uses_head)
        return {"rows": rows, "scores": self._combine_components(self._standardize_components(log_components))}

    def list_score_causes(self, reference: Reference, pool: Outputs, index: int, id_count: int) -> list[str]:
        """Return a clause for each unusual component of row `index` of `pool`, whose first `id_count` rows are ID."""

        def compute_z_scores(outputs: Outputs) -> Array:
            return standardize_by_id_set(self.compute_components(reference, outputs), id_count)

        z_scores = memoize_array(pool, f"{self.space_key.hash} components", compute_z_scores)[index]
        is_high = z_scores > EXPLANATION_Z_THRESHOLD
        classes = self.state["classes"]
        causes = []
        is_far_from_classes = is_high[LAYER_COMPONENT] or is_high[CLASS_COMPONENT]
        if len(classes) > 1 and (is_far_from_classes or is_high[BETWEEN_CLASS_COMPONENT]):
            image_outputs = Outputs.join((pool, np.array([index])))
            nearest_class = classes[self.spaces.compute_class_distances(image_outputs).nearest_class[0]]
            relation = "is unlike any class" if is_far_from_classes else "lies between the classes"
            causes.append(f'it {relation}, the nearest being "{nearest_class}"')
        elif is_high[LAYER_COMPONENT]:
            causes.append("it has features that the training images lack")
        if is_high[NEIGHBOR_COMPONENT] or is_high[HEAD_COMPONENT]:
            causes.append("no training image is much like it")
        appearance_z_score = z_scores[APPEARANCE_COMPONENTS].max()
        if appearance_z_score > _APPEARANCE_EXPLANATION_Z_THRESHOLD:
            is_main_cause = appearance_z_score == z_scores.max()
            causes.insert(0 if is_main_cause else len(causes), UNUSUAL_APPEARANCE_CAUSE)
        if causes:
            return causes
        if z_scores @ self.state["weights"] > _SLIGHTLY_UNUSUAL_SCORE:
            return ["it is a little unusual, in no one way"]
        return ["nothing about it stands out"]

    @property
    def _uses_head(self) -> bool:
        return bool(self.state["weights"][HEAD_COMPONENT])

    def _standardize_components(self, log_components: Array) -> Array:
        return (log_components - self.state["centre"]) / self.state["scale"]

    def _combine_components(self, z_scores: Array) -> Scores:
        appearance_threshold = self.state["odd look"]
        appearance_excess = z_scores[:, APPEARANCE_COMPONENTS].max(axis=1) - appearance_threshold
        return z_scores @ self.state["weights"] + np.maximum(appearance_excess, 0)


def standardize_by_id_set(values: Array, id_count: int) -> Array:
    """Standardize `values` by their first `id_count` rows: the ID images, which the network cannot have memorized."""
    id_values = values[:id_count]
    return (values - id_values.mean(axis=0)) / np.maximum(id_values.std(axis=0), _MIN_ID_STD)


def _compute_head_fraction(train: Outputs, class_count: int) -> float:
    """Return the head component's weight as a fraction of its maximum. It is 0 without a trained head."""
    if FROZEN_LAYER not in train.layers:
        return 0.0
    class_factor = np.interp(class_count, _HEAD_CLASS_COUNT_RANGE, (0, 1))
    size_factor = np.interp(len(train), _HEAD_TRAIN_SIZE_RANGE, (0, 1))
    return float(class_factor * size_factor)


def _shuffle_by_content(train: Outputs) -> Array:
    """Return a row permutation that depends only on the features, so that renaming files changes no score."""
    direction = np.random.default_rng(0).normal(size=train.feature_dim)
    projections = map_blocks(lambda block: train.features[block] @ direction, len(train))
    permutation = np.random.default_rng(0).permutation(len(train))
    return np.argsort(projections, stable=True)[permutation]


def _find_duplicate_groups(train: Outputs, row_order: Array, layer_names: list[str]) -> Array:
    """Return the near-duplicate group of each row in `row_order`. In a large set, every row is its own group."""
    if len(row_order) > MAX_NEAR_DUPLICATE_SEARCH_IMAGES:
        return np.arange(len(row_order))
    earliest_layer = concatenate_normalized_layers(train, layer_names[-1:])[row_order]
    last_layer = concatenate_normalized_layers(train, layer_names[:1])[row_order]
    labels = np.zeros(len(row_order)) if train.labels is None else train.labels[row_order]
    return ungroup_single_group_classes(find_near_duplicate_groups(earliest_layer, last_layer), labels)


def _cross_validate_components(
    train: Outputs, row_order: Array, layer_names: list[str], use_head: bool
) -> tuple[Array, Array]:
    """Return the held-out rows of `train` and their log components. Each fold holds out whole near-duplicate groups."""
    group_ids = _find_duplicate_groups(train, row_order, layer_names)
    shuffled_groups = np.random.default_rng(0).permutation(np.unique(group_ids))
    fold_size = int(np.clip(len(shuffled_groups) // _FOLD_COUNT, 1, _MAX_FOLD_GROUP_COUNT))

    def evaluate_fold(fold: slice) -> tuple[Array, Array]:
        is_held_out = np.isin(group_ids, shuffled_groups[fold])
        held_out_rows = row_order[is_held_out]
        fit_rows = row_order if is_held_out.all() else row_order[~is_held_out]
        held_out = train.select_rows(held_out_rows)
        spaces = FeatureSpaces.fit(train, fit_rows)
        train_graph = find_nearest_neighbors(
            spaces.compute_search_vectors(held_out), spaces.compute_search_vectors(train, fit_rows), NEIGHBOR_COUNT
        )
        head_graph = None
        if use_head:
            head_bank = concatenate_lazily([(train.unit, fit_rows)])
            head_graph = find_nearest_neighbors(held_out.unit, head_bank, NEIGHBOR_COUNT)
        class_components = spaces.compute_class_components(held_out)
        return held_out_rows, compute_log_components(train_graph, class_components, head_graph)

    folds = split_into_blocks(min(len(shuffled_groups), _FOLD_COUNT * fold_size), fold_size)
    evaluated_fold_count = math.ceil(_MIN_HELD_OUT_GROUP_COUNT / fold_size)
    fold_rows, fold_components = zip(*map_in_parallel(evaluate_fold, folds[:evaluated_fold_count]), strict=True)
    return np.concatenate(fold_rows), np.vstack(fold_components)
