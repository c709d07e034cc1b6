"""Grid search over a detector's parameters, on the tuning sets only, so that no test set can influence it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from oodscope.cache.keys import METRICS, POOLS, CacheKey
from oodscope.cache.store import CacheEntry, CacheStore
from oodscope.data import ImageSet
from oodscope.data.outputs import Outputs
from oodscope.detectors import Detector, NeighborDetector, scoring
from oodscope.detectors.base import copy_with_label_of
from oodscope.detectors.caching import build_scores_key
from oodscope.detectors.grid import get_tuned_values, has_preset_grid, list_candidates
from oodscope.detectors.introspection import fits_on_tuning_set
from oodscope.detectors.parameters import list_parameters
from oodscope.detectors.reference import Reference, build_search_key
from oodscope.detectors.requirements import UnsuitableParameterError, validate_detector
from oodscope.numerics.metrics import DetectionCurve
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import track_progress

logger = logging.getLogger(__name__)

# AUROCs are rounded before they are compared, so that floating-point noise does not break a tie.
AUROC_DECIMALS = 12


@dataclass(frozen=True)
class Tuner:
    """The grid search of one run. It requests outputs for `train_set`, `id_set` and `ood_set` only.

    `max_k` is the largest K in any grid, so that one neighbour search serves every candidate.
    """

    train_set: ImageSet
    id_set: ImageSet
    ood_set: ImageSet
    get_outputs_key: Callable[[ImageSet], CacheKey]
    get_outputs: Callable[[ImageSet], Outputs]
    get_reference: Callable[[], Reference]
    use_exact_search: bool
    max_k: int

    @property
    def _store(self) -> CacheStore:
        return self.train_set.store

    def _build_pool_key(self) -> CacheKey:
        return CacheKey(POOLS, None, self.get_outputs_key(self.id_set), self.get_outputs_key(self.ood_set))

    def _build_aurocs_key(self, detector: Detector) -> CacheKey:
        train_key = self.get_outputs_key(self.train_set)
        pool_key = self._build_pool_key()
        searched_count = max(len(self.train_set), len(self.id_set) + len(self.ood_set))
        search_key = build_search_key(searched_count, self.use_exact_search)
        candidates = list_candidates(detector)
        scores_keys = [build_scores_key(candidate, train_key, pool_key, search_key) for candidate in candidates]
        parameters = ("tuning", [candidate.group for candidate in candidates], has_preset_grid(detector))
        return CacheKey(METRICS, parameters, search_key, *scores_keys)

    def is_done(self, detector: Detector) -> bool:
        """Return whether the AUROCs of the candidates of `detector` are cached."""
        return self._store.find(self._build_aurocs_key(detector)) is not None

    def evaluate_candidates(self, detector: Detector) -> Array:
        """Return the AUROC of each parameter combination in the grid of `detector`.

        A combination that is too large for the data gives NaN in a preset's grid, and raises an error in a user's.
        """
        key = self._build_aurocs_key(detector)
        return self._store.get_or_compute(key, lambda: self._compute_aurocs(detector))["auroc"]

    def select_best_candidate[DetectorType: Detector](self, detector: DetectorType) -> DetectorType:
        """Return `detector` with the parameters that have the highest AUROC, or with the defaults if all are NaN.

        The first combination wins a tie.
        """
        aurocs = self.evaluate_candidates(detector).round(AUROC_DECIMALS)
        if np.isnan(aurocs).all():
            tuned_names = get_tuned_values(detector).keys()
            parameters = list_parameters(detector)
            defaults = {parameter.name: parameter.default for parameter in parameters if parameter.name in tuned_names}
            best_candidate = replace(detector, **defaults)
        else:
            best_candidate = list_candidates(detector)[np.nanargmax(aurocs)]
        return copy_with_label_of(self._fit_on_tuning_set_if_requested(best_candidate), detector)

    def _fit_on_tuning_set_if_requested[DetectorType: Detector](self, candidate: DetectorType) -> DetectorType:
        if not fits_on_tuning_set(candidate):
            return candidate
        tuning_reference = replace(self.get_reference(), train=self.get_outputs(self.id_set))
        return scoring.fit_on_reference(candidate, tuning_reference)

    def _compute_aurocs(self, detector: Detector) -> CacheEntry:
        reference = replace(self.get_reference(), max_k=self.max_k)
        parts = [(self.get_outputs(image_set), slice(None)) for image_set in (self.id_set, self.ood_set)]
        pool_outputs = Outputs.join(*parts, name="tune").attach_cache(self._store, self._build_pool_key())

        def compute_auroc(candidate: Detector) -> float:
            try:
                validate_detector(candidate, len(self.train_set), len(pool_outputs))
                candidate = self._fit_on_tuning_set_if_requested(candidate)
                scores = scoring.compute_scores(candidate, reference, pool_outputs)
            except UnsuitableParameterError:
                if has_preset_grid(detector):
                    return np.nan
                raise
            id_scores, ood_scores = np.split(scores, [len(self.id_set)])
            auroc, *_ = DetectionCurve.from_scores(id_scores, ood_scores).compute_metrics()
            return auroc

        candidates = track_progress(list_candidates(detector), f"Tuning {detector.name}", "settings")
        aurocs = np.array([compute_auroc(candidate) for candidate in candidates])
        if np.isnan(aurocs).all():
            logger.warning(
                f"No value in the preset's grid for {detector.name} suits this data, so its default is used."
            )
        return {"auroc": aurocs}


def find_max_grid_k(detectors: list[Detector]) -> int:
    """Return the largest K in the grids of `detectors`, or 0 if no neighbour detector has a grid."""
    max_k = 0
    for detector in detectors:
        if detector.attachments.grid and isinstance(detector, NeighborDetector):
            max_k = max(max_k, *(candidate.k for candidate in list_candidates(detector)))
    return max_k
