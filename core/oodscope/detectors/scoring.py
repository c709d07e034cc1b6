"""Fitting and scoring with any detector, with validation, caching and averaging over groups."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import reduce

import numpy as np

from oodscope.cache.keys import CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data.outputs import Outputs, Scores
from oodscope.detectors.base import Detector, Need, NeighborDetector
from oodscope.detectors.caching import build_fit_key, build_scores_key, copy_with_state
from oodscope.detectors.introspection import fits_on_tuning_set, has_fit, is_builtin
from oodscope.detectors.outputs_cache import get_or_compute_per_image
from oodscope.detectors.reference import Reference, build_search_key
from oodscope.runtime import plugins
from oodscope.runtime.errors import InvalidInputError, OodscopeError, UserCodeError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.shared_arrays import SharedArrayError, detect_mutations


def fit_detector[DetectorT: Detector](detector: DetectorT, reference: Reference) -> DetectorT:
    """Return `detector` fitted on the training set of `reference`. A fitted detector is returned unchanged."""
    if not has_fit(detector) or detector.attachments.state_key:
        return detector
    if fits_on_tuning_set(detector):
        raise InvalidInputError(
            f'Detector "{detector.label}" fits on the `id` set under [data.tune], so it needs a study.'
        )
    return fit_on_reference(detector, reference)


def fit_on_reference[DetectorT: Detector](detector: DetectorT, reference: Reference) -> DetectorT:
    """Return a copy of `detector` fitted on `reference.train`, which may be a tuning set. The state is cached."""
    train = reference.train

    def compute_state() -> CacheEntry:
        with _enter_detector_code(detector, reference, train):
            return _validate_state(detector.fit(reference))

    state_key = build_fit_key(detector, train.cache.key, build_search_key(len(train), reference.exact))
    state = train.cache.store.get_or_compute(state_key, compute_state)
    return copy_with_state(detector, state, state_key)


def compute_scores(detector: Detector, reference: Reference, outputs: Outputs) -> Scores:
    """Return the cached scores of `outputs`, shape (n_images,). For a transductive detector, `outputs` is the pool."""

    def build_key(part: Outputs) -> CacheKey:
        search_key = build_search_key(max(len(reference.train), len(part)), reference.exact)
        return build_scores_key(detector, reference.train.cache.key, part.cache.key, search_key)

    def compute_entry(part: Outputs) -> CacheEntry:
        reference.validate_outputs(part)
        fitted_detector = fit_detector(detector, reference)
        return {"scores": _compute_validated_scores(fitted_detector, reference, part)}

    if Need.POOL in detector.needs:
        entry = outputs.cache.store.get_or_compute(build_key(outputs), lambda: compute_entry(outputs))
    else:
        entry = get_or_compute_per_image(outputs, build_key, compute_entry)
    return _average_over_groups(entry["scores"], detector, reference, outputs)


def compute_k_sweep(detector: NeighborDetector, reference: Reference, pool: Outputs, max_k: int) -> Array:
    """Return the scores of `pool` at every K from 1 to `max_k`, shape (n_images, max_k)."""
    fitted_detector = fit_detector(detector, reference)
    with _enter_detector_code(detector, reference, pool):
        scores = fitted_detector.sweep(reference, pool, np.arange(1, max_k + 1))
    return _average_over_groups(scores, detector, reference, pool)


def _average_over_groups(scores: Array, detector: Detector, reference: Reference, pool: Outputs) -> Array:
    """Average each row of `scores` with those of its `detector.group - 1` nearest pool neighbours."""
    if detector.group == 1:
        return scores
    indices_by_rank = reference.find_pool_groups(pool, detector.group).T
    score_sums = reduce(np.add, (scores[indices] for indices in indices_by_rank))
    return score_sums / len(indices_by_rank)


def _validate_state(state: object) -> CacheEntry:
    """Return the result of `fit` as arrays that can be saved without pickling, or raise `TypeError`."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise TypeError(f"`fit` must return arrays by name, and not {type(state).__name__}")
    arrays = {name: np.asarray(values) for name, values in state.items()}
    for name, values in arrays.items():
        if values.dtype.hasobject:
            raise TypeError(f'"{name}" in its state is not a numeric or string array, so it cannot be saved')
    return arrays


def _compute_validated_scores(detector: Detector, reference: Reference, outputs: Outputs) -> Scores:
    with _enter_detector_code(detector, reference, outputs):
        scores = np.asarray(detector.score(reference, outputs), np.float64)
    call_description = _describe_call(detector, outputs)
    if scores.shape != (len(outputs),):
        raise UserCodeError(f"{call_description} gave shape {scores.shape}. It must give {len(outputs)} scores.")
    is_finite = np.isfinite(scores)
    if not is_finite.all():
        raise UserCodeError(f"{call_description} gave NaN or infinity, first in row {is_finite.argmin()}.")
    return scores


@contextmanager
def _enter_detector_code(detector: Detector, reference: Reference, outputs: Outputs) -> Iterator[None]:
    """Set up a call to `fit`, `score` or `sweep`, and convert its exceptions to `UserCodeError`."""
    try:
        with plugins.activate_plugin(type(detector)), ExitStack() as stack:
            if not is_builtin(detector):
                stack.enter_context(detect_mutations())
            if Need.LIVE in detector.needs:
                from oodscope.runtime.device import use_deterministic_algorithms

                stack.enter_context(use_deterministic_algorithms())
            yield
    except OodscopeError:
        raise
    except Exception as error:  # A user's detector can raise anything.
        if isinstance(error, SharedArrayError):
            reference.train.cache.store.mutated_by = detector.label
            outputs.cache.store.mutated_by = detector.label
        message = f"{_describe_call(detector, outputs)} failed: {type(error).__name__}: {error}"
        if "read-only" in str(error):
            message += ". Other detectors share that array, so change a `.copy()` of it"
        raise UserCodeError(message) from error


def _describe_call(detector: Detector, outputs: Outputs) -> str:
    return f'Detector "{detector.label}" on set "{outputs.name}"'
