"""`fused` and `fused-pool`: reference implementations, and statistical properties on simulated features."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.stats import median_abs_deviation
from sklearn.metrics import average_precision_score, roc_auc_score

from oodscope import OodscopeError, Outputs, Reference, p_values, score
from oodscope.detectors import scoring
from oodscope.detectors.fused.fused import Fused
from oodscope.numerics import local_density
from oodscope.numerics.neighbors import find_nearest_neighbors
from support.reference_implementations import compute_covariance, normalize_rows, whiten_layers

FEATURE_DIM = 48
LAYER_WEIGHTS = {"frozen": 1, "late": 1, "middle": 0.7, "early": 0.5}
CLASS_CENTERS = np.random.default_rng(0).normal(0, 0.7, (len(LAYER_WEIGHTS), 40, FEATURE_DIM)) + 2


def sample_outputs(labels, rng, copy_count=1):
    """Return outputs with `copy_count` near duplicates per entry of `labels`. Only the layers are informative."""
    originals = np.repeat(
        CLASS_CENTERS[:, labels] + rng.normal(size=(len(LAYER_WEIGHTS), len(labels), FEATURE_DIM)), copy_count, axis=1
    )
    activations = originals + rng.normal(0, 0.2 if copy_count > 1 else 0, originals.shape)
    layers = dict(zip(LAYER_WEIGHTS, activations.astype(np.float32), strict=True))
    layers["pixels"] = layers["early"][:, :6] * np.float32([1, 1, 1, 0.1, 0.1, 0.001])
    return Outputs(rng.normal(size=(activations.shape[1], 4)), labels=np.repeat(labels, copy_count), layers=layers)


def sample_id_outputs(train_count, rng, class_count=5, copy_count=1):
    return sample_outputs(np.arange(train_count) % class_count, rng, copy_count)


def join_outputs(*sets):
    return Outputs.join(*((outputs, slice(None)) for outputs in sets))


def select_frozen_layer(outputs):
    return Outputs(outputs.layers["frozen"], labels=outputs.labels)


def compute_reference_distances(queries, class_means, covariance):
    """Return squared distances: to the nearest class, and in the class subspace to that class and to the origin."""
    residuals = queries - class_means[cdist(queries, class_means).argmin(axis=1)]
    mean_differences = class_means - class_means[0]
    projection = np.linalg.pinv(mean_differences, 1e-8) @ mean_differences
    subspace_variance = max(np.trace(projection @ covariance), 1e-3)
    return (
        np.square(residuals).sum(axis=1) + 1e-3,
        np.square(residuals @ projection).sum(axis=1) + subspace_variance,
        np.square(queries @ projection).sum(axis=1) + subspace_variance,
    )


def compute_knn_distances(queries, references):
    cosine_distances = 1 - normalize_rows(queries) @ normalize_rows(references).T
    return np.sort(cosine_distances)[:, :5].mean(axis=1) + 0.01


def compute_pixel_distances(train, images):
    """Return the squared Mahalanobis distance of the pixel statistics of `images` from those of `train`."""
    statistics = train.layers["pixels"].astype(float)
    scale = np.maximum(statistics.std(axis=0), 0.02)
    covariance = compute_covariance(statistics / scale)
    precision = np.linalg.inv(covariance + 0.05 * covariance.diagonal().mean() * np.eye(6))
    mean = [statistics.mean(axis=0) / scale]
    return cdist(images.layers["pixels"] / scale, mean, "mahalanobis", VI=precision)[:, 0] ** 2 + 1e-3


def select_rows(outputs, rows):
    layers = {name: values[rows] for name, values in outputs.layers.items()}
    return Outputs(outputs.features[rows], labels=outputs.labels[rows], layers=layers)


def compute_reference_components(train, images, ridge):
    """Return the logarithms of the seven distances of `images` from a fit on `train`, shape (n_images, 7)."""
    whitened_train, whitened_images, *gaussian = whiten_layers(train, images, {"frozen": 1}, train.labels, ridge)
    _, last_class_distances, last_center_distances = compute_reference_distances(whitened_images, *gaussian)
    _, *all_layers = whiten_layers(train, images, LAYER_WEIGHTS, train.labels, ridge)
    full_distances, class_distances, _ = compute_reference_distances(*all_layers)
    _, *early_layer = whiten_layers(train, images, {"early": 1}, np.zeros(len(train), int), 0.05)
    early_distances, _, _ = compute_reference_distances(*early_layer)
    components = [
        compute_knn_distances(whitened_images, whitened_train),
        full_distances,
        class_distances,
        last_class_distances / last_center_distances,
        early_distances,
        compute_pixel_distances(train, images),
        compute_knn_distances(images.features, train.features),
    ]
    return np.log(components).T


def compute_reference_scores(components, calibration_components, class_count, head_weight=0):
    """Return the `fused` scores of `components`, standardized by `calibration_components`."""
    mean = calibration_components.mean(axis=0)
    scale = np.maximum(calibration_components.std(axis=0), [0.05] * 6 + [0.6])
    class_weight = min(1, (class_count - 1) / 3)
    weights = [1, 1, class_weight, class_weight, 0, 0, 3 * head_weight]
    total_scale = max(1, np.std(calibration_components / scale @ weights))
    z_scores = (components - mean) / scale
    return z_scores @ weights / total_scale + np.maximum(z_scores[:, 4:6].max(axis=1) - (3 - head_weight), 0)


def split_calibration_folds(train, fold_size, fold_count):
    """Return each fold's held-out rows: the rows, sorted along a seeded direction, are permuted twice with seed 0."""
    order = np.argsort(train.features @ np.random.default_rng(0).normal(size=train.features.shape[1]))
    permutation = np.random.default_rng(0).permutation(len(train))
    return order[permutation][permutation][: fold_size * fold_count].reshape(fold_count, fold_size)


@pytest.mark.parametrize(
    ("train_count", "class_count", "fold_size", "fold_count", "head_weight"),
    [(50, 5, 10, 5, 0), (600, 5, 120, 2, 0), (90, 2, 18, 5, 0), (90, 1, 18, 5, 0), (6000, 40, 1000, 1, 1 / 4 * 1 / 2)],
)
def test_fused_matches_reference_formula_and_calibration(train_count, class_count, fold_size, fold_count, head_weight):
    rng = np.random.default_rng(1)
    train = sample_id_outputs(train_count, rng, class_count)
    images = sample_outputs(np.arange(30) % 10, rng)
    appearance_shift = np.arange(30)[:, None] / 15
    early = images.layers["early"] - appearance_shift
    pixels = images.layers["pixels"] + appearance_shift[::-1] ** 4 / 10
    images = replace(images, layers=images.layers | {"early": early, "pixels": pixels})
    ridge = min(1.5, 600 / train_count)
    folds = split_calibration_folds(train, fold_size, fold_count)
    fold_components = []
    for held_out_rows in folds:
        fit_set = select_rows(train, np.setdiff1d(np.arange(train_count), held_out_rows))
        fold_components.append(compute_reference_components(fit_set, select_rows(train, held_out_rows), ridge))
    calibration = np.vstack(fold_components)
    components = compute_reference_components(train, images, ridge)

    appearance_thresholds = (calibration.mean(axis=0) + 3 * calibration.std(axis=0))[4:6]
    assert (components[:, 4:6] > appearance_thresholds).any(axis=0).all()
    expected = compute_reference_scores(components, calibration, class_count, head_weight)
    reference = Reference(train)
    assert_allclose(score("fused", reference, images), expected, atol=3e-3)

    held_out = scoring.fit_detector(Fused(), reference).cross_validate(train)
    expected = compute_reference_scores(calibration, calibration, class_count, head_weight)
    assert_allclose(held_out["scores"][held_out["rows"].argsort()], expected[folds.ravel().argsort()], atol=3e-3)


@pytest.mark.parametrize(
    ("train_count", "class_count", "has_labels", "copy_count"),
    [(50, 5, True, 1), (1500, 30, True, 1), (200, 2, True, 1), (200, 1, True, 1), (300, 5, False, 1), (60, 5, True, 6)],
)
def test_id_scores_are_standardized_up_to_cross_validation_bias(train_count, class_count, has_labels, copy_count):
    """Calibration fits use 4/5 of `train`, so new ID images score slightly below 0 under the full fit.

    The expected scores measure that bias on fresh images, with the reference formula and no cross-validation.
    """
    rng = np.random.default_rng(2)
    train = sample_id_outputs(train_count, rng, class_count, copy_count)
    # One image per near-duplicate group, so that the ID images have the same per-image noise as `train`.
    id_images = select_rows(sample_id_outputs(400, rng, class_count, copy_count), slice(None, None, copy_count))
    reference_train = train if has_labels else replace(train, labels=np.zeros(len(train), int))
    ridge = min(1.5, 600 / len(train))
    fit_set = select_rows(reference_train, np.arange(len(train) * 4 // 5))
    calibration = compute_reference_components(fit_set, id_images, ridge)
    components = compute_reference_components(reference_train, id_images, ridge)
    expected = compute_reference_scores(components, calibration, class_count if has_labels else 1)

    reference = Reference(train if has_labels else replace(train, labels=None))
    id_scores = score("fused", reference, id_images)
    # `fused` calibrates on at least min(train_count, 200) independent images. Tolerances are three standard errors.
    standard_error = np.sqrt(1 / min(train_count, 200) + 1 / len(id_images))
    assert id_scores.mean() == pytest.approx(expected.mean(), abs=3 * standard_error)
    assert id_scores.std() == pytest.approx(1, abs=3 * standard_error / np.sqrt(2))
    ood_scores = score("fused", reference, sample_outputs(30 + np.arange(100) % 10, rng))
    assert np.median(ood_scores) > np.quantile(id_scores, 0.95)


def test_fused_is_invariant_to_training_order():
    rng = np.random.default_rng(3)
    train = sample_id_outputs(200, rng)
    images = sample_id_outputs(20, rng, 10)
    shuffled = train.select_rows(rng.permutation(200))
    assert_allclose(score("fused", shuffled, images), score("fused", train, images), atol=1e-3)


@pytest.mark.parametrize("train_count", [1, 2, 4, 11])
@pytest.mark.parametrize("pool_size", [1, 7])
def test_fused_pool_scores_are_finite_for_tiny_sets(train_count, pool_size):
    rng = np.random.default_rng(4)
    assert np.isfinite(
        score("fused-pool", sample_id_outputs(train_count, rng), sample_id_outputs(pool_size, rng))
    ).all()


def test_fused_rejects_set_without_training_layer():
    rng = np.random.default_rng(5)
    images = sample_id_outputs(5, rng)
    with pytest.raises(OodscopeError, match='has no layer "late", but "train" has'):
        score("fused", sample_id_outputs(50, rng), replace(images, layers={"frozen": images.layers["frozen"]}))


def test_density_boost_matches_reference_formula():
    rng = np.random.default_rng(6)
    train_outputs = sample_id_outputs(240, rng)
    pool_outputs = join_outputs(
        sample_id_outputs(90, rng), sample_id_outputs(5, rng, copy_count=6), sample_outputs([9] * 12, rng)
    )
    train = normalize_rows(train_outputs.layers["frozen"] - 2)
    pool = normalize_rows(pool_outputs.layers["frozen"] - 2)
    duplicate_groups = np.r_[:90, np.repeat(np.arange(90, 95), 6), 95:107]
    scores = rng.normal(size=132) + 3 * (np.arange(132) >= 120)
    pool_distances = cdist(pool, pool, "cosine")
    train_distances = np.sort(cdist(pool, train, "cosine"))

    def find_distinct_neighbors(index):
        nearest_by_group = {}
        for neighbor_index in pool_distances[index].argsort():
            nearest_by_group.setdefault(duplicate_groups[neighbor_index], neighbor_index)
        return list(nearest_by_group.values())[1:6]

    def standardize(values):
        return (values - np.median(values)) / median_abs_deviation(values, scale="normal")

    neighbor_indices = np.array([find_distinct_neighbors(index) for index in range(132)])
    k = round(5 * 240 / 107)
    train_radii = train_distances[:, :k].mean(axis=1) + 0.01
    pool_radii = np.take_along_axis(pool_distances, neighbor_indices, axis=1).mean(axis=1) + 0.01
    density_ratios = standardize(np.log(train_radii / pool_radii))
    gate_weight = np.clip((density_ratios[scores >= np.quantile(scores, 0.9)].mean() - 0.4) / 1.1, 0, 1)
    neighbor_evidence = standardize((scores + density_ratios)[neighbor_indices].mean(axis=1))
    expected = 0.8 * gate_weight * np.maximum(standardize(density_ratios + neighbor_evidence), 0)
    assert expected[120:].mean() > 1
    graph = find_nearest_neighbors(pool, pool, local_density.SEARCH_NEIGHBOR_COUNT, np.arange(132))
    assert_allclose(local_density.compute_density_boost(scores, graph, train_distances, 240), expected, atol=1e-3)


def simulate_audit_scores(outlier_count, trial_count, copy_count=1):
    """Return scores by detector name, shape (trial_count, 220 + outlier_count).

    Each row has 100 calibration images, 120 ID audit images, and then outliers of one class.
    """
    rng = np.random.default_rng(7)
    reference = Reference(select_frozen_layer(sample_id_outputs(300, rng)))
    scores_by_detector = {"fused": [], "fused-pool": []}
    for trial in range(trial_count):
        calibration_images = sample_id_outputs(100, rng)
        id_images = sample_id_outputs(120 // copy_count, rng, copy_count=copy_count)
        outliers = sample_outputs([5 + trial % 30] * 10, rng)
        features = join_outputs(calibration_images, id_images, outliers).layers["frozen"]
        pool = Outputs(features[: 220 + outlier_count])
        for name, trial_scores in scores_by_detector.items():
            trial_scores.append(score(name, reference, pool))
    return {name: np.array(trial_scores) for name, trial_scores in scores_by_detector.items()}


def test_fused_pool_halves_average_precision_error_for_clustered_outliers():
    errors = {
        name: 1 - np.mean([average_precision_score(np.arange(130) >= 120, scores[100:]) for scores in trials])
        for name, trials in simulate_audit_scores(outlier_count=10, trial_count=15).items()
    }
    assert 0 < errors["fused-pool"] < errors["fused"] / 2


def test_fused_pool_keeps_auroc_for_isolated_outlier():
    auroc = {
        name: np.mean([roc_auc_score(np.arange(121) == 120, scores[100:]) for scores in trials])
        for name, trials in simulate_audit_scores(outlier_count=1, trial_count=60).items()
    }
    assert auroc["fused-pool"] > auroc["fused"] - 0.005


@pytest.mark.parametrize("copy_count", [1, 6])
@pytest.mark.parametrize("outlier_count", [0, 10])
def test_fused_pool_keeps_false_positive_rate_with_near_duplicates(copy_count, outlier_count):
    trials = simulate_audit_scores(outlier_count, 80, copy_count)["fused-pool"]
    false_positive_rate = np.mean([p_values(scores[100:220], scores[:100]) <= 0.05 for scores in trials])
    assert false_positive_rate == pytest.approx(0.05, abs=0.02)
