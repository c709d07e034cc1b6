"""The aggregates of the selected rows of an `ExplorerTable`. They need no sort, since a pool caches its ranking."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from oodscope.evaluation.exploration.table import OOD_OUTCOMES, OUTCOME_COLUMN, ExplorerTable
from oodscope.numerics.metrics import METRIC_NAMES, DetectionCurve
from oodscope.runtime.lazy_array import Array

CURVE_POINT_COUNT = 200

type ImageOrder = Literal["highest", "lowest", "disagreement"]


@dataclass(frozen=True)
class DetectionSummary:
    """The metrics and curves of a selection.

    Attributes:
        metrics: The value of each of `METRIC_NAMES`.
        completed_with: "ID" or "OOD" if the selection has no such image, so that all of the pool's were used instead.
        points: The false positive rate, true positive rate and precision along the curve, shape (n_points, 3).
        operating_point: The same three values at the threshold. The precision is None if no image is flagged.
    """

    metrics: dict[str, float]
    completed_with: Literal["ID", "OOD"] | None
    points: Array
    operating_point: tuple[float, float, float | None]


@dataclass(frozen=True)
class SelectionSummary:
    """What the Explorer's views display about a selection.

    Attributes:
        ranking: The selected pool indices, by decreasing score.
        counts_by_column: For each column, the number of images with each label and outcome, shape (n_labels, 4).
        histogram_counts: The number of ID images and of target images in each score bin, shape (2, n_bins).
        purity: The mean neighbour purity, or None if the selection is empty.
        detection: None if the selection is empty, or if the pool has no ground truth.
    """

    ranking: Array
    counts_by_column: dict[str, Array]
    histogram_counts: Array
    purity: float | None
    detection: DetectionSummary | None


def summarize_selection(table: ExplorerTable, mask: Array) -> SelectionSummary:
    """Aggregate the rows of `table` where `mask` is true."""
    ranking = rank_selection(table, mask)
    is_empty = len(ranking) == 0
    has_metrics = table.pool.has_ood_labels and not is_empty
    return SelectionSummary(
        ranking=ranking,
        counts_by_column=_count_labels(table, np.flatnonzero(mask)),
        histogram_counts=_count_scores(table, ranking),
        purity=None if is_empty else float(table.purities[mask].mean()),
        detection=_summarize_detection(table, mask, ranking) if has_metrics else None,
    )


def rank_selection(table: ExplorerTable, mask: Array) -> Array:
    """Return the pool indices where `mask` is true, by decreasing score."""
    ranking = table.pool.rank_images(table.detector)
    return ranking[mask.take(ranking)]


def reorder_images(table: ExplorerTable, ranking: Array, order: ImageOrder) -> Array:
    """Return `ranking` by decreasing score, by increasing score, or by the decreasing gap of the two percentiles."""
    if order == "highest":
        return ranking
    if order == "lowest":
        return ranking[::-1]
    first_percentiles = table.pool.compute_percentiles(table.detector)[ranking]
    second_percentiles = table.pool.compute_percentiles(table.second_detector)[ranking]
    return ranking[np.argsort(-np.abs(first_percentiles - second_percentiles), stable=True)]


def _count_labels(table: ExplorerTable, pool_indices: Array) -> dict[str, Array]:
    outcome_count = len(OOD_OUTCOMES)
    outcomes = table.columns[OUTCOME_COLUMN].codes.take(pool_indices)
    counts_by_column = {}
    for name, column in table.columns.items():
        cell_indices = column.codes.take(pool_indices).astype(np.intp)
        cell_indices *= outcome_count
        cell_indices += outcomes
        counts = np.bincount(cell_indices, minlength=outcome_count * len(column.labels))
        counts_by_column[name] = counts.reshape(-1, outcome_count)
    return counts_by_column


def _count_scores(table: ExplorerTable, ranking: Array) -> Array:
    """Return the histogram of each set's images in `ranking`. The outer bins include the scores beyond them."""
    ascending_indices = ranking[::-1]
    scores = table.scores.take(ascending_indices)
    is_target = ascending_indices >= table.pool.id_count
    counts = []
    for set_scores in (scores[~is_target], scores[is_target]):
        lower_counts = np.searchsorted(set_scores, table.histogram_edges[1:-1])
        counts.append(np.diff(lower_counts, prepend=0, append=len(set_scores)))
    return np.array(counts)


def _summarize_detection(table: ExplorerTable, mask: Array, ranking: Array) -> DetectionSummary:
    """Evaluate the selection. If it lies within one set, compare it with the entire other set, as for a class."""
    pool = table.pool
    id_mask, ood_mask = pool.split(mask)
    completed_with: Literal["ID", "OOD"] | None = None
    if not id_mask.any():
        completed_with = "ID"
        ranking = rank_selection(table, mask | ~pool.is_target)
    elif not ood_mask.any():
        completed_with = "OOD"
        ranking = rank_selection(table, mask | pool.is_target)

    scores = table.scores.take(ranking)
    is_ood = ranking >= pool.id_count
    # Tied scores share one threshold.
    flagged_counts = np.flatnonzero(np.r_[True, scores[1:] != scores[:-1], True])
    true_positives = np.cumulative_sum(is_ood, dtype=np.int32, include_initial=True).take(flagged_counts)
    curve = DetectionCurve(flagged_counts - true_positives, true_positives)
    metrics = dict(zip(METRIC_NAMES, curve.compute_metrics().tolist(), strict=True))

    fprs = curve.fpr
    tprs = curve.tpr
    precisions = curve.precision
    threshold_index = int(np.searchsorted(flagged_counts, np.count_nonzero(scores > table.threshold)))
    # The first point flags no image, so its precision is undefined.
    precision = float(precisions[threshold_index]) if threshold_index else None
    operating_point = (float(fprs[threshold_index]), float(tprs[threshold_index]), precision)
    spaced_indices = np.searchsorted(fprs + tprs, np.linspace(0, 2, CURVE_POINT_COUNT))
    point_indices = np.unique(np.r_[spaced_indices, threshold_index].clip(1))
    points = np.column_stack([fprs[point_indices], tprs[point_indices], precisions[point_indices]])
    return DetectionSummary(metrics, completed_with, points, operating_point)
