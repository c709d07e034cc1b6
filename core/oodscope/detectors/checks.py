"""Checks of the detector contract, on which caching, pools, K sweeps and guards rely."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from oodscope.data.outputs import PIXELS_LAYER, InferenceHooks, Outputs
from oodscope.detectors import Detector, NeighborDetector, scoring
from oodscope.detectors.arrays import resolve_detector, score
from oodscope.detectors.caching import copy_with_state
from oodscope.detectors.introspection import is_transductive
from oodscope.detectors.reference import Reference
from oodscope.numerics.metrics import evaluate
from oodscope.runtime.errors import UserCodeError
from oodscope.runtime.lazy_array import Array

_RELATIVE_TOLERANCE = 2e-4
_ABSOLUTE_TOLERANCE = 2e-6
_MAX_CHECKED_K = 7
_SINGLE_IMAGE_CHECK_COUNT = 3


def check_detector(detector: str | Detector | type[Detector], *sets: Outputs) -> None:
    """Check that a detector follows the contract of the built-in detectors.

    Its scores must be finite, deterministic, higher for OOD images, and independent of the image order and the class
    names. They must be independent of the other images unless it declares `Need.POOL`. `fit` must return everything
    that it learns, and `sweep` must agree with scoring at each K.

    Args:
        detector: A detector, its class, or its label.
        *sets: Training, ID and clearly OOD outputs, in that order. Defaults to synthetic outputs.

    Raises:
        UserCodeError: If the detector violates the contract. The message lists each violated rule.
    """
    detector = detector() if isinstance(detector, type) else resolve_detector(detector)
    train, id_outputs, ood_outputs = sets or make_blob_outputs()
    pool = Outputs.join((id_outputs, slice(None)), (ood_outputs, slice(None)))
    all_rows = np.arange(len(pool))
    shuffled_rows = np.random.default_rng(0).permutation(len(pool))

    def score_rows(rows: Array, variant: Detector = detector, train_variant: Outputs = train) -> Array:
        # Both outputs are new objects, so no result comes from a cache.
        return score(variant, replace(train_variant), pool.select_rows(rows))

    expected_scores = score_rows(all_rows)

    def matches_expected(rows: Array, variant: Detector = detector, train_variant: Outputs = train) -> bool:
        scores = score_rows(rows, variant, train_variant)
        score_scale = max(1, np.abs(expected_scores).mean())
        return np.allclose(scores, expected_scores[rows], _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE * score_scale)

    def ranks_ood_higher() -> bool:
        id_scores, ood_scores = np.split(expected_scores, [len(id_outputs)])
        return evaluate(id_scores, ood_scores)["auroc"] > 0.5

    def has_complete_state() -> bool:
        state = scoring.fit_detector(detector, Reference(replace(train))).state
        state_copy = {name: np.array(values) for name, values in state.items()}
        return matches_expected(all_rows, copy_with_state(replace(detector), state_copy))

    def ignores_class_names() -> bool:
        classes = [str(-code) for code in range(train.codes.max() + 1)]
        renamed_train = replace(train, labels=(-train.codes).astype(str), classes=classes)
        return matches_expected(all_rows, train_variant=renamed_train)

    def ignores_other_images() -> bool:
        return all(matches_expected(shuffled_rows[[index]]) for index in range(_SINGLE_IMAGE_CHECK_COUNT))

    def has_consistent_sweep() -> bool:
        assert isinstance(detector, NeighborDetector)
        max_k = min(_MAX_CHECKED_K, len(train), len(pool))
        sweep_scores = scoring.compute_k_sweep(detector, Reference(replace(train)), pool, max_k)
        for k in (1, max_k):
            scores = score_rows(all_rows, replace(detector, k=k))
            if not np.allclose(sweep_scores[:, k - 1], scores, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE):
                return False
        return True

    checks: dict[str, Callable[[], bool]] = {
        "OOD images must score higher": ranks_ood_higher,
        "the same outputs must give the same scores, so seed anything random": lambda: matches_expected(all_rows),
        "the order of the images must not matter": lambda: matches_expected(shuffled_rows),
        "all that `fit` learns must be in what it returns": has_complete_state,
    }
    if train.labels is not None:
        checks["the names of the classes must not matter"] = ignores_class_names
    if not is_transductive(detector):
        checks["an image must score alone as it does among others, unless `needs` has Need.POOL"] = ignores_other_images
    if isinstance(detector, NeighborDetector):
        checks["`sweep` must give at each K what that K gives alone"] = has_consistent_sweep
    violated_rules = [rule for rule, check in checks.items() if not check()]
    if violated_rules:
        raise UserCodeError(f'Detector "{detector.label}" breaks the contract: {"; ".join(violated_rules)}.')


def make_blob_outputs(
    class_sizes: tuple[int, ...] = (60, 60, 60), feature_dim: int = 12, query_count: int = 30, seed: int = 0
) -> list[Outputs]:
    """Return synthetic training, ID and OOD outputs of a linear classifier on non-negative Gaussian blobs."""
    rng = np.random.default_rng(seed)
    class_count = len(class_sizes)
    class_means = rng.gamma(1, 2, (class_count, feature_dim)) + 1
    overall_mean = class_means.mean(axis=0)
    offsets = class_means - overall_mean
    weight = 3 * offsets / np.square(offsets).sum(axis=1, keepdims=True) + rng.normal(0, 0.01, class_means.shape)
    bias = 1 - weight @ overall_mean

    def make_outputs(name: str, means: Array, labels: Array, anomaly_strength: float = 0) -> Outputs:
        features = np.abs(means + rng.normal(0, 0.5, means.shape)).astype(np.float32)
        pixel_statistics = rng.normal(anomaly_strength, 1, (len(features), 5)).astype(np.float32)
        hooks = InferenceHooks(compute_patches=lambda index: _make_patch_grids(features[index], anomaly_strength))
        return Outputs.from_classifier(
            features, (weight, bias), labels=labels, layers={PIXELS_LAYER: pixel_statistics}, hooks=hooks, name=name
        )

    train_labels = np.repeat(np.arange(class_count), class_sizes)
    id_labels = np.arange(query_count) % class_count
    ood_means = overall_mean * rng.uniform(0.2, 1.2, (query_count, feature_dim))
    return [
        make_outputs("train", class_means[train_labels], train_labels),
        make_outputs("id", class_means[id_labels], id_labels),
        make_outputs("ood", ood_means, id_labels + 7, anomaly_strength=1),
    ]


def _make_patch_grids(image_features: Array, anomaly_strength: float) -> list[Array]:
    """Return a coarse and a fine grid, seeded by `image_features`. `anomaly_strength` shifts one fine patch."""
    rng = np.random.default_rng(image_features.view(np.uint32))
    coarse_grid, fine_grid = (rng.normal(3, 1, (side, side, 4)).astype(np.float32) for side in (2, 4))
    row, column = rng.integers(4, size=2)
    fine_grid[row, column, 0] -= 8 * anomaly_strength
    return [coarse_grid, fine_grid]
