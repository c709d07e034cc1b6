"""Calibration for a diagnosis: near duplicates are merged, and `id` is matched to the audit set's class frequencies."""

from dataclasses import dataclass

import numpy as np

from oodscope.cache.keys import METRICS, CacheKey
from oodscope.data.outputs import Outputs, normalize_rows
from oodscope.detectors import scoring
from oodscope.detectors.fused.fused import Fused
from oodscope.experiment import Pool
from oodscope.numerics import local_density
from oodscope.numerics.neighbors import NeighborGraph, compute_cosine_distances, find_nearest_neighbors
from oodscope.runtime.lazy_array import Array, build_lazy_array

MAX_SAMPLE_SIZE = 2000  # images of a set from which class frequencies and the typical distance are estimated
DUPLICATE_NEIGHBOR_COUNT = 10
CLASS_RATIO_CONFIDENCE = 0.95
MIN_CALIBRATION_COUNT = 40  # class matching keeps at least this many images, so that p-values reach 0.025
SUFFICIENT_ID_COUNT = 1000  # with this many `id` images, cross-validated training scores add little power


@dataclass(frozen=True)
class ClassMix:
    """Confidence bounds on each class's frequency in the audit set divided by its frequency in `id`.

    Attributes:
        classes: The sorted class names, shape (n_classes,).
        upper_ratios: The upper bound of each class's ratio, shape (n_classes,).
        max_ratio: The lower bound for the most over-represented class, and at least 1.
    """

    classes: Array
    upper_ratios: Array
    max_ratio: float

    def subsample(self, labels: Array) -> Array:
        """Return indices into `labels` that have about the audit set's class frequencies, by rejection sampling."""
        acceptance = self.upper_ratios[np.searchsorted(self.classes, labels)] / self.max_ratio
        draws = np.random.default_rng(0).random(len(labels)) / acceptance
        accepted_count = max(int((draws < 1).sum()), MIN_CALIBRATION_COUNT)
        return np.argsort(draws, stable=True)[:accepted_count]


@dataclass(frozen=True)
class Calibration:
    """ID images with the audit set's class frequencies, so that label shift alone raises no finding.

    Attributes:
        id_indices: Indices into `id`, at most one for each near-duplicate group.
        scores: The default detector's scores of those images and, if `_can_cross_validate`, of training images.
        max_class_ratio: The `ClassMix.max_ratio` of the audit set.
    """

    id_indices: Array
    scores: Array
    max_class_ratio: float


def group_near_duplicates(pool: Pool) -> tuple[Array, Array]:
    """Return a near-duplicate group number for each image of `id`, and for each image of the audit set.

    Near duplicates must be close in two spaces. In the whitened space, the scale is their own distance from `train`. In
    the backbone's features, it is the median distance from `id` to `train`. The first test alone would merge a distant
    novel class into one group.
    """
    fused = _fit_fused(pool)
    reference = pool.reference
    outputs = pool.outputs
    neighbors = reference.find_pool_neighbors(
        outputs, local_density.SEARCH_NEIGHBOR_COUNT, fused.space_key, fused.spaces.compute_search_vectors
    )
    neighbors = neighbors[:, :DUPLICATE_NEIGHBOR_COUNT].astype(np.int32)
    whitened = fused.spaces.compute_search_vectors(outputs)
    features = build_lazy_array(len(outputs), lambda rows: normalize_rows(outputs.backbone_features[rows]))
    max_distance = local_density.MAX_NEAR_DUPLICATE_DISTANCE_RATIO * _compute_typical_distance(pool)
    is_close = compute_cosine_distances(features, features, neighbors) <= max_distance
    is_same_set = pool.is_target[:, None] == pool.is_target[neighbors]
    distances = np.where(is_close & is_same_set, compute_cosine_distances(whitened, whitened, neighbors), np.inf)
    train_neighbors = fused.find_train_neighbors(reference, outputs)
    train_distances = train_neighbors.distances[:, : local_density.POOL_NEIGHBOR_COUNT].mean(axis=1)
    groups = local_density.group_near_duplicates(NeighborGraph(neighbors, distances), train_distances)
    return pool.split(groups)


def select_representatives(groups: Array, scores: Array) -> Array:
    """Return the index of the image with the median score in each group, in order of increasing score."""
    order = np.lexsort((scores, groups))
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    indices = order[starts + sizes // 2]
    return indices[np.argsort(scores[indices], stable=True)]


def build_calibration(pool: Pool, id_indices: Array, audit_indices: Array) -> Calibration:
    """Match the `id_indices` of `id` to the class frequencies among the `audit_indices` of the audit set."""
    id_outputs = pool.run.get_outputs(pool.id_set)
    audit_outputs = pool.run.get_outputs(pool.target_set)
    fused = _fit_fused(pool)
    classes = fused.state["classes"]
    id_predictions = _predict_classes(fused, id_outputs, id_indices)
    audit_sample = np.random.default_rng(0).permutation(audit_indices)[:MAX_SAMPLE_SIZE]
    audit_predictions = _predict_classes(fused, audit_outputs, audit_sample)
    class_mix = estimate_class_mix(classes, id_predictions, audit_predictions)

    # True labels are preferred: the misclassified images of a class are also its highest-scoring ones.
    labels = pool.id_set.labels[id_indices]
    labels = np.where(np.isin(labels, classes), labels, id_predictions)
    matched_indices = id_indices[class_mix.subsample(labels)]
    id_scores, _ = pool.split(pool.scores(pool.run.default_detector))
    scores = id_scores[matched_indices]
    if _can_cross_validate(pool):
        train_labels, train_scores = _cross_validate_train(pool, fused)
        train_scores = raise_to_match(train_scores, id_scores[id_indices])
        scores = np.r_[scores, train_scores[class_mix.subsample(train_labels)]]
    return Calibration(matched_indices, scores, class_mix.max_ratio)


def estimate_class_mix(classes: Array, id_predictions: Array, audit_predictions: Array) -> ClassMix:
    """Bound each class's frequency ratio by the Clopper-Pearson interval of its split between the two sets."""
    from scipy.special import betaincinv

    id_counts = np.bincount(np.searchsorted(classes, id_predictions), minlength=len(classes))
    audit_counts = np.bincount(np.searchsorted(classes, audit_predictions), minlength=len(classes))
    # A count of zero gives NaN, where the bound is 0 or 1.
    lower = np.nan_to_num(betaincinv(audit_counts, id_counts + 1, 1 - CLASS_RATIO_CONFIDENCE), nan=0)
    upper = np.nan_to_num(betaincinv(audit_counts + 1, id_counts, CLASS_RATIO_CONFIDENCE), nan=1)
    size_ratio = len(id_predictions) / len(audit_predictions)
    lower_ratios = size_ratio * lower / (1 - lower)
    upper_ratios = size_ratio * upper / np.maximum(1 - upper, 1e-12)
    return ClassMix(classes, upper_ratios, max(1.0, float(lower_ratios.max())))


def raise_to_match(scores: Array, id_scores: Array) -> Array:
    """Shift and scale `scores` so that their median and interquartile range are at least those of `id_scores`."""
    from scipy.stats import iqr

    median = np.median(scores)
    scale = max(1, iqr(id_scores) / max(iqr(scores), 1e-6))
    return (scores - median) * scale + max(median, np.median(id_scores))


def _can_cross_validate(pool: Pool) -> bool:
    """Return whether held-out training images score as new ID images do, which needs a backbone not trained on them."""
    run = pool.run
    is_frozen = run.has_network and run.spec.is_frozen
    return is_frozen and isinstance(run.default_detector, Fused) and len(pool.id_set) < SUFFICIENT_ID_COUNT


def _cross_validate_train(pool: Pool, fused: Fused) -> tuple[Array, Array]:
    """Return the labels and the `fused` scores of training images that were held out from a fit."""
    train = pool.reference.train
    key = CacheKey(METRICS, "cross-validated scores", fused.space_key)
    result = pool.cache.store.get_or_compute(key, lambda: fused.cross_validate(train))
    labels = np.full(len(train), "") if train.labels is None else train.labels.astype(str)
    return labels[result["rows"]], result["scores"]


def _fit_fused(pool: Pool) -> Fused:
    return scoring.fit_detector(Fused(), pool.reference)


def _predict_classes(fused: Fused, outputs: Outputs, indices: Array) -> Array:
    """Return the name of the nearest training class for each of the `indices`."""
    class_distances = fused.spaces.compute_class_distances(Outputs.join((outputs, indices)))
    return fused.state["classes"][class_distances.nearest_class]


def _compute_typical_distance(pool: Pool) -> float:
    """Return the median cosine distance from `id` to its nearest training images, in the backbone's features."""
    train_features, id_features = (
        normalize_rows(pool.run.get_outputs(images).backbone_features[images.sample_indices(MAX_SAMPLE_SIZE)])
        for images in (pool.train_set, pool.id_set)
    )
    k = min(local_density.POOL_NEIGHBOR_COUNT, len(train_features))
    distances = find_nearest_neighbors(id_features, train_features, k).distances
    return float(np.median(distances.mean(axis=1)))
