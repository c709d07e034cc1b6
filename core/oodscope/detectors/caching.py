"""Cache keys of a detector's fit and scores, and measurements: per-image arrays shared by detectors with one fit."""

import uuid
from collections.abc import Callable
from functools import singledispatch
from typing import Any

from oodscope.cache.keys import DETECTOR_FITS, MEASUREMENTS, SCORES, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data.outputs import Outputs
from oodscope.detectors.base import Detector, DetectorState, copy_with_attachments
from oodscope.detectors.introspection import has_fit, is_builtin, uses_neighbor_search
from oodscope.detectors.outputs_cache import get_or_compute_per_image
from oodscope.detectors.parameters import list_parameters
from oodscope.runtime import plugins
from oodscope.runtime.lazy_array import Array


@singledispatch
def get_cache_identity(detector: Detector) -> list[Any]:
    """Return JSON values that determine the scores of `detector` before they are averaged over `group`.

    A class whose scores depend on a file or on another library registers an overload.
    """
    parameter_reprs = [
        (parameter.name, repr(parameter.value)) for parameter in list_parameters(detector) if parameter.name != "group"
    ]
    code_identity = is_builtin(detector) or plugins.compute_code_digest(type(detector))
    return [detector.name, detector.version, parameter_reprs, code_identity]


def build_fit_key(detector: Detector, train_key: CacheKey, search_key: CacheKey) -> CacheKey:
    """Return the key of the state of `detector`. Built-in detectors that inherit the same `fit` share one state."""
    if detector.attachments.state_key:
        return detector.attachments.state_key
    if not is_builtin(detector):
        return CacheKey(DETECTOR_FITS, get_cache_identity(detector), train_key, search_key)
    fit_parameters = [
        (parameter.name, parameter.value)
        for parameter in list_parameters(detector)
        if parameter.name not in detector.traits.score_only_parameters
    ]
    return CacheKey(DETECTOR_FITS, (type(detector).fit.__qualname__, detector.version, fit_parameters), train_key)


def build_scores_key(detector: Detector, train_key: CacheKey, outputs_key: CacheKey, search_key: CacheKey) -> CacheKey:
    """Return the key of the scores of `detector` on `outputs_key`, before they are averaged over `group`."""
    parent_keys = [train_key, outputs_key]
    if has_fit(detector):
        parent_keys.append(build_fit_key(detector, train_key, search_key))
    if uses_neighbor_search(detector):
        parent_keys.append(search_key)
    if detector.traits.uses_measurements:
        parent_keys.append(CacheKey(MEASUREMENTS, None))
    return CacheKey(SCORES, get_cache_identity(detector), *parent_keys)


def copy_with_state[DetectorT: Detector](
    detector: DetectorT, state: DetectorState, state_key: CacheKey | None = None
) -> DetectorT:
    """Return a copy of `detector` that is fitted with `state`. `state_key` defaults to a unique key."""
    state_key = state_key or CacheKey(DETECTOR_FITS, uuid.uuid4().hex)
    return copy_with_attachments(detector, state=state, state_key=state_key)


def get_state_key(detector: Detector) -> CacheKey:
    """Return the key of the state of `detector`, which must be fitted."""
    assert detector.attachments.state_key, "the detector is not fitted"
    return detector.attachments.state_key


def get_or_compute_measurement(
    detector: Detector, name: str, outputs: Outputs, compute: Callable[[Outputs], CacheEntry], entry_name: str = ""
) -> Array:
    """Return the per-image array `name` from the result of `compute`, cached for all detectors with the same state.

    `entry_name` (default: `name`) identifies the whole result of `compute` in the cache.
    """
    state_key = get_state_key(detector)

    def build_key(part: Outputs) -> CacheKey:
        return CacheKey(MEASUREMENTS, entry_name or name, state_key, part.cache.key)

    return get_or_compute_per_image(outputs, build_key, compute, name)[name]
