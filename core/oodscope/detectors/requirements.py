"""Checks that a model and its sets meet a detector's requirements."""

from collections.abc import Collection
from functools import singledispatch

import numpy as np

from oodscope.cache.store import CacheEntry
from oodscope.data.outputs import FROZEN_LAYER, PIXELS_LAYER, Outputs
from oodscope.detectors.base import DEFAULT_K, Detector, Need, NeighborDetector
from oodscope.detectors.external.from_file import ScoreFileDetector
from oodscope.runtime.errors import ConfigError

_TRAIN_ONLY_NEEDS = (Need.CLASSES, Need.HEAD)


class UnsuitableParameterError(ConfigError):
    """A parameter exceeds the size, dimension or rank of the data."""


def get_capabilities(outputs: Outputs) -> list[str]:
    """Return the names of the needs that `outputs` meet. The list is cached under the outputs' own key."""
    entry = outputs.cache.store.get_or_compute(outputs.cache.key, lambda: _detect_capabilities(outputs))
    return entry["capabilities"]


def compute_satisfied_needs(train_capabilities: Collection[str], *other_capabilities: Collection[str]) -> set[Need]:
    """Return the needs that every set meets. Only the training set must have labels and the classifier's weights."""
    train_needs = {Need[name] for name in train_capabilities}
    return {
        need
        for need in train_needs
        if need in _TRAIN_ONLY_NEEDS or all(need.name in capabilities for capabilities in other_capabilities)
    }


@singledispatch
def get_needs(detector: Detector) -> tuple[Need, ...]:
    """Return the needs of `detector`. A class whose needs depend on its parameters registers an overload."""
    return detector.needs


def get_unsupported_reason(detector: Detector, satisfied_needs: Collection[Need]) -> str | None:
    """Return why `detector` cannot run given `satisfied_needs`, or None if it can."""
    missing_needs = [need for need in get_needs(detector) if need not in satisfied_needs]
    if not missing_needs:
        return None
    if Need.LOGITS in missing_needs and Need.PROBABILITIES in satisfied_needs:
        return (
            "It needs raw logits, but `logits` contains softmax or log-softmax values. "
            "Export the classifier's output before the softmax."
        )
    return f"It needs {' and '.join(need.value for need in missing_needs)}."


def validate_detector(detector: Detector, train_size: int, pool_size: int) -> None:
    """Raise if `group` or `k` is too large for `train_size` and `pool_size`, or if a score file is invalid."""
    _check_count(detector, "group", detector.group, pool_size, "the pool")
    # The default K is exempt, because `score` lowers it to the largest valid K.
    if isinstance(detector, NeighborDetector) and detector.k != DEFAULT_K:
        max_k = detector.get_max_k(train_size, pool_size)
        train_description = '"train"' if max_k == train_size else "its bank"
        searched_set = "the pool" if Need.POOL in detector.needs else train_description
        _check_count(detector, "k", detector.k, max_k, searched_set)
    if isinstance(detector, ScoreFileDetector):
        detector.validate_file()


def _check_count(detector: Detector, parameter_name: str, value: int, set_size: int, set_description: str) -> None:
    if value > set_size:
        raise UnsuitableParameterError(
            f'Detector "{detector.name}": {parameter_name} is {value}, but {set_description} has only {set_size} '
            "images. Lower it."
        )


def _detect_capabilities(outputs: Outputs) -> CacheEntry:
    has_classifier = outputs.logits is not None and outputs.logits.shape[1] > 1
    is_met_by_need = {
        Need.LOGITS: has_classifier and outputs.has_raw_logits,
        Need.PROBABILITIES: has_classifier,
        Need.CLASSES: outputs.labels is not None and len(np.unique(outputs.labels)) > 1,
        Need.HEAD: outputs.head_weight is not None,
        # The first row usually settles this without a pass over all features.
        Need.NONNEGATIVE: outputs.features[:1].min() >= 0 and outputs.features.min() >= 0,
        Need.LIVE: has_classifier and outputs.hooks.compute_perturbed_logits is not None,
        Need.PIXELS: PIXELS_LAYER in outputs.layers,
        Need.PATCHES: outputs.hooks.compute_patches is not None,
        Need.LAYERS: bool(outputs.layers.keys() - {PIXELS_LAYER, FROZEN_LAYER}),
        Need.WORDS: outputs.hooks.embed_negative_labels is not None,
        Need.POOL: True,
    }
    return {"capabilities": [need.name for need, is_met in is_met_by_need.items() if is_met]}
