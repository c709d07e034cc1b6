"""Outlier scores and label error probabilities within one set, by cross-validation over near-duplicate groups."""

from dataclasses import dataclass

import numpy as np

from oodscope.data.outputs import Outputs, compute_softmax
from oodscope.data.source import UNLABELED
from oodscope.detectors.fused.components import (
    BETWEEN_CLASS_COMPONENT,
    LAYER_COMPONENT,
    NEIGHBOR_COMPONENT,
    FeatureSpaces,
    compute_log_components,
    concatenate_normalized_layers,
)
from oodscope.numerics.neighbors import NeighborGraph, find_nearest_neighbors
from oodscope.runtime import memory
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import track_progress

FOLD_COUNT = 5
MIN_DISTINCT_IMAGE_COUNT = 20  # below this number of near-duplicate groups, no image is scored
# The second pass is fitted without this fraction of highest-scoring images, so that outliers do not mask each other.
TRIMMED_FRACTION = 0.05
COMPONENT_WEIGHTS = {LAYER_COMPONENT: 2, NEIGHBOR_COMPONENT: 1, BETWEEN_CLASS_COMPONENT: 0.5}
OUTLIER_Z_THRESHOLD = 3
NORMAL_90TH_PERCENTILE = 1.2816
MIN_STANDARD_DEVIATION = 0.02
VOTING_NEIGHBOR_COUNT = 10
VOTE_TEMPERATURE = 0.1  # in cosine distance
VOTE_PSEUDOCOUNT = 0.1
LABEL_NOISE_PRIOR = 0.03  # the prior probability that a label is wrong
MIN_LABEL_ERROR_PROBABILITY = 0.08  # above which a label is reported
MIN_FITTED_CLASS_SIZE = 3  # a label is checked only if its class has this many images outside the fold
MAX_WEIGHT_FIT_IMAGE_COUNT = 5000
MAX_LOGIT_WEIGHT = 20
BYTES_PER_IMAGE_AND_CLASS = 24


@dataclass(frozen=True)
class QualityScores:
    """Cross-validated scores, each of shape (n_images,).

    Attributes:
        outlier_scores: Robust z-scores. Higher means more likely an outlier.
        label_error_probabilities: The probability that each label is wrong, or 0 if no other class is more likely.
        suggested_labels: The most likely class of each image.
    """

    outlier_scores: Array
    label_error_probabilities: Array
    suggested_labels: Array


@dataclass(frozen=True)
class _FoldFit:
    """Feature spaces that were fitted without one fold, and that fold's outputs and nearest fitted neighbours."""

    held_out_rows: Array
    fitted_rows: Array
    held_out_outputs: Outputs
    spaces: FeatureSpaces
    neighbors: NeighborGraph

    def compute_outlier_components(self) -> Array:
        """Return the log score components in `COMPONENT_WEIGHTS`, shape (n_held_out, 3)."""
        class_components = self.spaces.compute_class_components(self.held_out_outputs)
        return compute_log_components(self.neighbors, class_components, None)[:, list(COMPONENT_WEIGHTS)]


def compute_quality_scores(outputs: Outputs, groups: Array) -> QualityScores:
    """Score each image of `outputs` with a fit that excludes all images with the same number in `groups`."""
    image_count = len(outputs)
    labels = np.full(image_count, UNLABELED) if outputs.labels is None else outputs.labels
    if len(np.unique(groups)) < MIN_DISTINCT_IMAGE_COUNT:
        return QualityScores(np.zeros(image_count), np.zeros(image_count), labels)
    classes, class_indices = np.unique(labels, return_inverse=True)
    class_count = len(classes)
    required_bytes = BYTES_PER_IMAGE_AND_CLASS * image_count * class_count
    memory.require_memory(required_bytes, f"Checking {image_count:,} images in {class_count:,} classes")
    folds = _assign_folds(groups, class_indices)

    log_components = np.empty((image_count, len(COMPONENT_WEIGHTS)))
    logits = np.empty((2, image_count, class_count), np.float32)  # of the LDA and k-NN classifiers
    is_checked = labels != UNLABELED
    for fold in track_progress(range(FOLD_COUNT), "Checking labels", "folds"):
        fit = _fit_fold(outputs, is_held_out=folds == fold, is_fitted=folds != fold)
        rows = fit.held_out_rows
        fitted_class_indices = class_indices[fit.fitted_rows]
        class_sizes = np.bincount(fitted_class_indices, minlength=class_count)
        log_components[rows] = fit.compute_outlier_components()
        logits[0, rows] = _compute_lda_logits(fit.spaces, fit.held_out_outputs, class_sizes > 0)
        logits[1, rows] = _compute_knn_logits(fit.neighbors, fitted_class_indices, class_count)
        is_checked[rows] &= class_sizes[class_indices[rows]] >= MIN_FITTED_CLASS_SIZE
    nearest_classes = logits[0].argmax(axis=1)
    initial_scores = _compute_outlier_scores(log_components, nearest_classes)

    is_inlier = initial_scores <= np.quantile(initial_scores, 1 - TRIMMED_FRACTION)
    for fold in track_progress(range(FOLD_COUNT), "Finding outliers", "folds"):
        fit = _fit_fold(outputs, is_held_out=folds == fold, is_fitted=(folds != fold) & is_inlier)
        log_components[fit.held_out_rows] = fit.compute_outlier_components()
    outlier_scores = _compute_outlier_scores(log_components, nearest_classes)

    is_checked &= outlier_scores <= OUTLIER_Z_THRESHOLD
    error_probabilities, predictions = _estimate_label_errors(logits, class_indices, is_checked, classes != UNLABELED)
    return QualityScores(outlier_scores, error_probabilities, classes[predictions])


def _assign_folds(groups: Array, class_indices: Array) -> Array:
    """Return the fold of each image. The shuffled `groups` of each class are assigned round-robin."""
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    random_keys = np.random.default_rng(0).random(len(first_indices))
    group_order = np.lexsort((random_keys, class_indices[first_indices]))
    group_folds = np.argsort(group_order) % FOLD_COUNT
    return group_folds[group_indices]


def _fit_fold(outputs: Outputs, is_held_out: Array, is_fitted: Array) -> _FoldFit:
    held_out_rows = np.flatnonzero(is_held_out)
    shuffled_rows = np.random.default_rng(0).permutation(len(outputs))
    fitted_rows = shuffled_rows[is_fitted[shuffled_rows]]
    held_out_outputs = outputs.select_rows(held_out_rows)
    spaces = FeatureSpaces.fit(outputs, fitted_rows)
    held_out_vectors = spaces.compute_search_vectors(held_out_outputs)
    fitted_vectors = spaces.compute_search_vectors(outputs, fitted_rows)
    neighbors = find_nearest_neighbors(held_out_vectors, fitted_vectors, min(VOTING_NEIGHBOR_COUNT, len(fitted_rows)))
    return _FoldFit(held_out_rows, fitted_rows, held_out_outputs, spaces, neighbors)


def _compute_outlier_scores(log_components: Array, nearest_classes: Array) -> Array:
    """Combine the `log_components`, shape (n_images, 3), into one robust z-score for each image.

    Classes differ in spread, so half the median of the images with the same nearest class is subtracted first.
    """
    adjusted_components = log_components.copy(order="F")
    for class_index in np.unique(nearest_classes):
        is_member = nearest_classes == class_index
        adjusted_components[is_member] -= np.median(log_components[is_member], axis=0) / 2
    relative_distances = np.exp(adjusted_components - np.median(adjusted_components, axis=0))
    weighted_sums = _standardize_robustly(relative_distances) @ list(COMPONENT_WEIGHTS.values())
    return _standardize_robustly(weighted_sums)


def _standardize_robustly(values: Array) -> Array:
    """Standardize each column by its median and 90th percentile, which a very compact class does not affect."""
    median, upper_decile = np.quantile(values, [0.5, 0.9], axis=0)
    scale = np.maximum((upper_decile - median) / NORMAL_90TH_PERCENTILE, MIN_STANDARD_DEVIATION)
    return (values - median) / scale


def _compute_lda_logits(spaces: FeatureSpaces, outputs: Outputs, is_fitted_class: Array) -> Array:
    """Return linear discriminants, shape (n_images, n_classes). An unfitted class gets each image's lowest value."""
    class_means = spaces.all_layers.class_means
    features = np.asarray(concatenate_normalized_layers(outputs, spaces.layer_names))
    fitted_logits = spaces.all_layers.whiten(features) @ class_means.T - np.square(class_means).sum(1) / 2
    logits = np.repeat(fitted_logits.min(axis=1, keepdims=True), len(is_fitted_class), axis=1)
    logits[:, is_fitted_class] = fitted_logits
    return logits


def _compute_knn_logits(neighbors: NeighborGraph, fitted_class_indices: Array, class_count: int) -> Array:
    """Return the logarithm of each class's distance-weighted vote among `neighbors`, shape (n_images, n_classes)."""
    image_count = len(neighbors.indices)
    votes = np.full((image_count, class_count), VOTE_PSEUDOCOUNT)
    weights = np.exp((neighbors.distances[:, :1] - neighbors.distances) / VOTE_TEMPERATURE)
    np.add.at(votes, (np.arange(image_count)[:, None], fitted_class_indices[neighbors.indices]), weights)
    return np.log(votes)


def _estimate_label_errors(
    logits: Array, class_indices: Array, is_checked: Array, is_named_class: Array
) -> tuple[Array, Array]:
    """Return the posterior probability that each label is wrong, and the index of each image's most likely class.

    The two classifiers' `logits`, shape (2, n_images, n_classes), are rescaled in place. Their weights maximise the
    likelihood of the labels under uniform label noise. Images that are not `is_checked` get a probability of 0.
    """
    from scipy.optimize import minimize

    class_count = is_named_class.sum()
    if class_count < 2 or not is_checked.any():
        return np.zeros(len(class_indices)), class_indices
    logits /= np.maximum(logits.std(axis=2).mean(axis=1), 1e-6)[:, None, None]

    def compute_likelihoods(weights: Array, rows: Array) -> tuple[Array, Array, Array]:
        """Return P(label and it is correct), P(label and it is wrong), and the most likely class, for each row."""
        combined_logits = np.tensordot(weights, logits[:, rows], 1)
        probabilities = compute_softmax(np.where(is_named_class, combined_logits, -np.inf))
        label_probabilities = probabilities[np.arange(len(rows)), class_indices[rows]]
        correct_likelihoods = (1 - LABEL_NOISE_PRIOR) * label_probabilities
        error_likelihoods = LABEL_NOISE_PRIOR * (1 - label_probabilities) / (class_count - 1)
        return correct_likelihoods, error_likelihoods, probabilities.argmax(axis=1)

    sample_rows = np.random.default_rng(0).permutation(np.flatnonzero(is_checked))[:MAX_WEIGHT_FIT_IMAGE_COUNT]

    def compute_loss(weights: Array) -> float:
        correct_likelihoods, error_likelihoods, _ = compute_likelihoods(weights, sample_rows)
        return -np.log(correct_likelihoods + error_likelihoods).mean()

    weights = minimize(compute_loss, [1, 1], bounds=[(0, MAX_LOGIT_WEIGHT)] * 2).x
    correct_likelihoods, error_likelihoods, predictions = compute_likelihoods(weights, np.arange(len(class_indices)))
    error_probabilities = error_likelihoods / (correct_likelihoods + error_likelihoods)
    return np.where(is_checked & (predictions != class_indices), error_probabilities, 0), predictions
