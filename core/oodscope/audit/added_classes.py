"""Correction for label shift towards the classes that `refit` added.

An added class has few training images, so all its images score high, and a transductive detector raises them further
when an audit set contains many. Its calibration images are the only valid reference for those scores, but are too small
a part of `id` to move a threshold. They are therefore weighted by the class's estimated frequency in the audit set
(weighted conformal prediction: Podkopaev and Ramdas, 2021). All added classes are treated as one stratum.
"""

from dataclasses import dataclass

import numpy as np

from oodscope.data import ImageSet
from oodscope.data.outputs import normalize_rows
from oodscope.detectors import Detector
from oodscope.detectors.introspection import is_transductive
from oodscope.experiment import Pool
from oodscope.numerics.gaussian import compute_class_means, group_indices_by_class
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_blocks


@dataclass(frozen=True)
class AddedClassMix:
    """The presence of added classes in `id` and in one audit set.

    Attributes:
        classes: The names of the added classes.
        is_added: Whether each image of `id` belongs to an added class, shape (n_id_images,).
        audit_fraction: The estimated fraction of the audit set that belongs to one.
    """

    classes: Array
    is_added: Array
    audit_fraction: float

    @property
    def weights(self) -> Array:
        """Weights of the images of `id` that sum to 1 and give the added classes their `audit_fraction`."""
        added_weight = self.audit_fraction / self.is_added.sum()
        original_weight = (1 - self.audit_fraction) / (~self.is_added).sum()
        return np.where(self.is_added, added_weight, original_weight)

    @property
    def effective_count(self) -> int:
        """Kish's effective sample size of the weighted `id`."""
        return round(1 / np.square(self.weights).sum())

    def compute_p_values(self, scores: Array, id_scores: Array, calibration_count: int) -> Array:
        """Return the weighted p-values of `scores`, with `id_scores` counting as `calibration_count` images in all."""
        order = np.argsort(id_scores)
        tail_weights = np.append(np.cumsum(self.weights[order][::-1])[::-1], 0)
        lower_counts = np.searchsorted(id_scores[order], scores, side="left")
        return np.minimum(1, (1 + calibration_count * tail_weights[lower_counts]) / (1 + calibration_count))


def estimate_added_class_mix(pool: Pool) -> AddedClassMix | None:
    """Return the mix for the audit set of `pool`, or None unless `id` contains both added and original classes."""
    if not pool.id_set.source.added_count:
        return None
    original_classes = np.unique(pool.train_set.labels[~_is_added_image(pool.train_set)])
    added_classes = np.setdiff1d(pool.train_set.labels, original_classes)
    is_added = _is_added_image(pool.id_set) & ~np.isin(pool.id_set.labels, original_classes)
    if is_added.all() or not is_added.any():
        return None
    id_predictions, audit_predictions = pool.split(_predict_is_added(pool, added_classes))
    return AddedClassMix(added_classes, is_added, estimate_class_fraction(audit_predictions, id_predictions[is_added]))


def estimate_class_fraction(audit_predictions: Array, member_predictions: Array) -> float:
    """Return a class's fraction of an audit set, from boolean predictions for that set and for known members.

    The predicted fraction is divided by the recall, because a class with few training images is often misclassified.
    False positives are not subtracted, which errs towards larger p-values.
    """
    smoothed_recall = (member_predictions.sum() + 1) / (len(member_predictions) + 1)
    return min(1.0, float(audit_predictions.mean() / smoothed_recall))


def uses_class_weights(pool: Pool, detector: Detector) -> bool:
    """Return whether flags are weighted. Those of an inductive `detector` are not, so that they equal a guard's."""
    return is_transductive(detector) and estimate_added_class_mix(pool) is not None


def adjust_for_added_classes(pool: Pool, detector: Detector, p_values: Array) -> Array:
    """Return the larger of each of the audit set's `p_values` and its weighted p-value under `detector`.

    The weights are estimates. Taking the larger value preserves the guarantee of the unweighted `p_values`. A score
    above all of `id` keeps its p-value, so an added class with m calibration images can be flagged at a rate of
    about 1 / (m + 1), even if the chosen rate is lower.
    """
    mix = estimate_added_class_mix(pool)
    if mix is None or not is_transductive(detector):
        return p_values
    id_scores, scores = pool.split(pool.scores(detector))
    return np.maximum(p_values, mix.compute_p_values(scores, id_scores, len(id_scores)))


def _is_added_image(images: ImageSet) -> Array:
    """Return whether `refit` added each of the `images`. Added images are the last rows of a source."""
    return images.source_rows >= images.summary.source_image_count - images.source.added_count


def _predict_is_added(pool: Pool, added_classes: Array) -> Array:
    """Return whether the nearest training class mean of each image of `pool` is one of the `added_classes`."""

    def predict_membership() -> Array:
        train = pool.reference.train
        class_names, indices_by_class = group_indices_by_class(train.labels, len(train))
        class_means = normalize_rows(compute_class_means(train.unit, indices_by_class))
        features = pool.outputs.unit
        nearest_classes = map_blocks(lambda block: (features[block] @ class_means.T).argmax(axis=1), len(features))
        return np.isin(class_names, added_classes)[nearest_classes]

    cache_name = "is added class", added_classes.tolist()
    parent_keys = pool.cache.key, pool.run.get_outputs_key(pool.train_set)
    return pool.cache.get_or_compute_array(cache_name, predict_membership, *parent_keys)
