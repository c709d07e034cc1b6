"""Anomaly heatmaps from `patch-knn`, on a colour scale that is calibrated on ID images."""

from dataclasses import dataclass

import numpy as np

from oodscope.cache.keys import METRICS, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data.outputs import Outputs
from oodscope.detectors import scoring
from oodscope.detectors.caching import build_scores_key
from oodscope.detectors.distance.patch_knn import PatchKnn, compute_peak_score, describe_peak_location
from oodscope.detectors.reference import build_search_key
from oodscope.experiment.pool import Pool
from oodscope.experiment.run import Run
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.progress import track_progress

MAX_CALIBRATION_IMAGES = 100
# A peak above this quantile of the ID images' peak scores is anomalous.
ID_PEAK_QUANTILE = 0.9


@dataclass(frozen=True)
class AnomalyPeak:
    """The most anomalous region of one image, compared with the peaks of ID images.

    Attributes:
        location: A phrase such as "at the upper left".
        exceeding_id_count: The number of calibration images whose peak score is at least as high.
        id_count: The number of calibration images.
    """

    location: str
    exceeding_id_count: int
    id_count: int

    @property
    def is_anomalous(self) -> bool:
        """Whether the peak score is above `ID_PEAK_QUANTILE` of the calibration images' peak scores."""
        return self.exceeding_id_count < round((1 - ID_PEAK_QUANTILE) * self.id_count, 6)

    @property
    def description(self) -> str:
        """One sentence for the user on where the peak is, and how rare it is among ID images."""
        finding = f"A spot {self.location} stands out" if self.is_anomalous else "No spot stands out"
        exceeding_count = self.exceeding_id_count or "none"
        return f"{finding}: one as unusual is found in {exceeding_count} of {self.id_count} ID images."


@dataclass(frozen=True)
class AnomalyMap:
    """One image's heatmap.

    Attributes:
        intensity: A grid that covers the whole image, from 0 (typical of ID images) to 1.
        peak: The most anomalous region.
    """

    intensity: Array
    peak: AnomalyPeak


def supports_anomaly_maps(run: Run) -> bool:
    """Return whether the model of `run` provides the patch features that `patch-knn` needs."""
    return run.get_unsupported_reason(PatchKnn()) is None


def build_calibration_key(run: Run) -> CacheKey:
    """Return the cache key of the ID images' peak scores under `run`."""
    train_set = run.sets["train"]
    search_key = build_search_key(len(train_set), run.use_exact_search)
    train_key = run.get_outputs_key(train_set)
    id_key = run.get_outputs_key(run.sets["id"])
    scores_key = build_scores_key(_select_patch_detector(run), train_key, id_key, search_key)
    return CacheKey(METRICS, ("heatmap calibration", MAX_CALIBRATION_IMAGES), scores_key)


def is_calibrated(run: Run) -> bool:
    """Return whether the patch bank and the ID peak scores of `run` are cached."""
    return run.store.find(build_calibration_key(run)) is not None


def calibrate_anomaly_maps(run: Run) -> Array:
    """Return the peak scores of a sample of ID images, fitting the patch bank first if it is not cached."""

    def compute_id_peak_scores() -> CacheEntry:
        detector = _fit_patch_detector(run)
        id_outputs = run.get_outputs(run.sets["id"])
        indices = np.random.default_rng(0).permutation(len(id_outputs))[:MAX_CALIBRATION_IMAGES].tolist()
        peak_scores = [
            compute_peak_score(detector.compute_anomaly_map(id_outputs, index))
            for index in track_progress(indices, "Calibrating heatmaps on ID images", "images")
        ]
        return {"peaks": np.array(peak_scores)}

    return run.store.get_or_compute(build_calibration_key(run), compute_id_peak_scores)["peaks"]


def compute_anomaly_map(run: Run, outputs: Outputs, index: int = 0) -> AnomalyMap:
    """Return the heatmap of image `index` in `outputs`. The first call for `run` also calibrates the scale."""
    id_peak_scores = calibrate_anomaly_maps(run)
    distances = _fit_patch_detector(run).compute_anomaly_map(outputs, index)
    peak_score = compute_peak_score(distances)
    exceeding_id_count = int((id_peak_scores >= peak_score).sum())
    peak = AnomalyPeak(describe_peak_location(distances), exceeding_id_count, len(id_peak_scores))
    if not peak.is_anomalous:
        return AnomalyMap(np.zeros_like(distances), peak)
    # The scale starts at the median ID peak and saturates well above the ID peaks. A still higher peak extends the
    # scale, because otherwise its surroundings would saturate too.
    median_id_peak, high_id_peak = np.quantile(id_peak_scores, [0.5, ID_PEAK_QUANTILE])
    scale = max(3 * (high_id_peak - median_id_peak), peak_score - median_id_peak)
    return AnomalyMap(((distances - median_id_peak) / scale).clip(0, 1), peak)


def find_anomaly_peak(pool: Pool, index: int) -> AnomalyPeak:
    """Return the most anomalous region of image `index` in `pool`."""
    return compute_anomaly_map(pool.run, pool.outputs, index).peak


def _select_patch_detector(run: Run) -> PatchKnn:
    """Return the study's own `patch-knn` detector, or else one with the default parameters."""
    study_detectors = (detector for detector in run.detectors.values() if isinstance(detector, PatchKnn))
    detector = run.get_detector(next(study_detectors, PatchKnn()))
    assert isinstance(detector, PatchKnn)
    return detector


def _fit_patch_detector(run: Run) -> PatchKnn:
    return scoring.fit_detector(_select_patch_detector(run), run.reference)
