"""One-sentence explanations of an audited image's p-value and score."""

import numpy as np

from oodscope.audit.added_classes import uses_class_weights
from oodscope.audit.appearance import (
    ANALYSIS_SIDE_PIXELS,
    compute_appearance_statistics,
    describe_appearance_differences,
    sample_appearance,
)
from oodscope.audit.flags import AuditResult
from oodscope.data.outputs import Outputs
from oodscope.detectors import scoring
from oodscope.detectors.base import DEFAULT_K
from oodscope.detectors.explanations import UNUSUAL_APPEARANCE_CAUSE, explain_score
from oodscope.experiment import Pool
from oodscope.runtime.errors import OodscopeError
from oodscope.runtime.lazy_array import Array

MIN_REPORTED_DISTANCE_RATIO = 1.2  # an image's distance from `train` / the median such distance of `id`
MAX_APPEARANCE_DESCRIPTION_COUNT = 2


def explain_flag(audit: AuditResult, rank: int) -> str:
    """Return a sentence that compares the image at `rank` with the calibration set, and gives its score's causes."""
    row = audit.ranking.iloc[rank]
    calibration_count = audit.calibration_counts[rank]
    higher_count = round(row["p_value"] * (1 + calibration_count)) - 1
    qualifier = " of similarly sized classes" if calibration_count < audit.id_count else ""
    if higher_count:
        if uses_class_weights(audit.pools[row["set"]], audit.detector):
            qualifier += " (weighted by class frequency)"
        prefix = "Only " if row["flagged"] else ""
        comparison = f"{prefix}{higher_count:,} of {calibration_count:,} ID images{qualifier} score as high"
    else:
        comparison = f"It scores above every ID image{qualifier}"
    causes = "; ".join(list_score_causes(audit, rank))
    return f"{comparison}: {causes}."


def list_score_causes(audit: AuditResult, rank: int) -> list[str]:
    """Return a clause for each cause of the score of the image at `rank`.

    If the detector gives no explanation, the clause describes the image's nearest training neighbours.
    """
    pool = audit.pools[audit.ranking["set"].iloc[rank]]
    pool_index = int(audit.ranking["position"].iloc[rank])
    detector = scoring.fit_detector(audit.detector, pool.reference)
    causes = explain_score(detector, pool.reference, pool.outputs, pool_index, len(pool.id_set))
    if UNUSUAL_APPEARANCE_CAUSE in causes:
        if appearance_cause := _describe_appearance(pool, pool_index):
            causes[causes.index(UNUSUAL_APPEARANCE_CAUSE)] = appearance_cause
        elif len(causes) > 1:
            causes.remove(UNUSUAL_APPEARANCE_CAUSE)
    return causes or [_describe_train_neighbors(pool, pool_index)]


def compute_median_id_distance(pool: Pool) -> float:
    """Return the median distance from an ID image of `pool` to its nearest training images."""

    def compute_median() -> Array:
        distances = pool.reference.neighbors(pool.run.get_outputs(pool.id_set)).distances
        mean_distances = distances[:, :DEFAULT_K].mean(axis=1)
        return np.array(np.median(mean_distances))

    return float(pool.cache.get_or_compute_array("median ID distance", compute_median, pool.cache.neighbors_key))


def _describe_appearance(pool: Pool, pool_index: int) -> str | None:
    """Return a clause on how the image's appearance differs from the training set's, or None if it does not."""
    image_set, index = pool.locate(pool_index)
    try:
        statistics = compute_appearance_statistics(image_set.load_image(index, ANALYSIS_SIDE_PIXELS))
        train_statistics = sample_appearance(pool.train_set).statistics
    except OodscopeError:  # A file was deleted or modified after scoring, which the dashboard reports separately.
        return None
    descriptions = describe_appearance_differences(statistics, train_statistics)[:MAX_APPEARANCE_DESCRIPTION_COUNT]
    if not descriptions:
        return None
    return f"it is {' and '.join(descriptions)} than nearly all the training images"


def _describe_train_neighbors(pool: Pool, pool_index: int) -> str:
    """Return a clause with the image's distance from the training set and the label of its nearest neighbour."""
    image_outputs = Outputs.join((pool.outputs, np.array([pool_index])))
    neighbors = pool.reference.neighbors(image_outputs)
    distance_ratio = neighbors.distances[0, :DEFAULT_K].mean() / max(compute_median_id_distance(pool), 1e-9)
    nearest_label = pool.train_set.labels[neighbors.indices[0, 0]]
    label_clause = f', and the closest is labelled "{nearest_label}"' if nearest_label else ""
    if distance_ratio < MIN_REPORTED_DISTANCE_RATIO:
        return f"it is no further from the training images than a typical ID image{label_clause}"
    return f"it is {distance_ratio:,.1f} times as far from the training images as a typical ID image{label_clause}"
