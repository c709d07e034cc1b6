"""Disagreement and rank correlation between detectors."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from oodscope.detectors import Detector
from oodscope.evaluation.thresholds import compute_threshold
from oodscope.experiment import Pool
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array

_MIN_DETECTORS_FOR_CLUSTERING = 3


def disagreement(pool: Pool, first: str | Detector, second: str | Detector) -> pd.DataFrame:
    """Compare two detectors on each image, with each detector's threshold at a true negative rate of 95%.

    Args:
        pool: The pool of an OOD set or an audit set.
        first: A detector or its label.
        second: Another detector or its label.

    Returns:
        One row per image, in pool order, with the columns of `pool.images` and `is_ood` (NA for the images of an
        audit set). `first` and `second` are the image's percentiles among the ID scores of each detector. `only` is
        "first" or "second" if only that detector flags the image, and otherwise "".

    Raises:
        InvalidInputError: If a detector is unknown, or the model does not support it.
    """
    is_ood = pd.Series(pool.is_target)
    if not pool.has_ood_labels:
        is_ood = is_ood.astype("boolean").mask(pool.is_target)
    first_flags = pool.scores(first) > compute_threshold(pool, first)
    second_flags = pool.scores(second) > compute_threshold(pool, second)
    return pool.images.assign(
        is_ood=is_ood,
        first=pool.compute_percentiles(first),
        second=pool.compute_percentiles(second),
        only=np.select([first_flags & ~second_flags, second_flags & ~first_flags], ["first", "second"], ""),
    )


def find_exclusive_detections(frame: pd.DataFrame, which: str) -> Array:
    """Find the OOD images that only one of two detectors flags.

    Args:
        frame: The result of `disagreement`.
        which: The detector that flags the images: "first" or "second".

    Returns:
        Indices into the pool, shape (n_detections,), by decreasing difference between the two percentiles.

    Raises:
        InvalidInputError: If `which` has another value, or if `frame` describes an audit set.
    """
    if which not in ("first", "second"):
        raise InvalidInputError(f'which must be "first" or "second"; got {which!r}.')
    if frame["is_ood"].isna().any():
        raise InvalidInputError(
            "frame describes an audit set, whose OOD images are unknown. Use a set under [data.ood]."
        )
    detections = frame[frame["is_ood"] & (frame["only"] == which)]
    percentile_gaps = (detections["first"] - detections["second"]).abs()
    return percentile_gaps.sort_values(ascending=False, kind="stable").index.to_numpy()


def rank_correlations(pool: Pool, detectors: Sequence[str | Detector] | None = None) -> pd.DataFrame:
    """Compute Spearman's rank correlation between the scores of each pair of detectors.

    Args:
        pool: The pool of an OOD set or an audit set.
        detectors: Detectors or their labels. Default: the study's.

    Returns:
        A square matrix whose index and columns are the detectors' labels. Hierarchical clustering orders them, so
        that similar detectors are adjacent.

    Raises:
        InvalidInputError: If a detector is unknown, or the model does not support it.
    """
    from scipy.cluster import hierarchy

    selected_detectors = pool.run.select_detectors(detectors)
    labels = [detector.label for detector in selected_detectors]

    def compute_correlations() -> Array:
        scores = pd.DataFrame({index: pool.scores(detector) for index, detector in enumerate(selected_detectors)})
        return scores.rank().corr().to_numpy()

    score_keys = [pool.cache.get_scores_key(detector) for detector in selected_detectors]
    correlations = pool.cache.get_or_compute_array("correlations", compute_correlations, *score_keys)
    matrix = pd.DataFrame(correlations, index=labels, columns=labels)
    if len(labels) < _MIN_DETECTORS_FOR_CLUSTERING:
        return matrix
    distances = 1 - matrix.fillna(0).to_numpy()[np.triu_indices(len(labels), 1)]
    linkage = hierarchy.linkage(distances.clip(0), "average", optimal_ordering=True)
    order = hierarchy.leaves_list(linkage)
    return matrix.iloc[order, order]
