"""The Explorer's responses about a selection or an entire pool."""

import base64
import math
from typing import Any

import numpy as np

from oodscope import analysis
from oodscope.api import Array, DetectionSummary, Explorer, SelectionSummary
from oodscope_dashboard.server.explorer.images import serialize_pool_tile
from oodscope_dashboard.server.explorer.requests import (
    ExplorerRequest,
    PointsRequest,
    SelectionRequest,
    SummaryRequest,
    ThresholdRequest,
)

# A column with more values is represented by those with the most selected images.
MAX_BAR_COUNT = 2000
_PASSING_STEPS_PER_PERCENT = 100
_ROUNDING_TOLERANCE = 1e-6


def encode_points(explorer: Explorer, request: PointsRequest) -> bytes:
    """Return each image's x and y as little-endian float32 values."""
    return explorer.get_points(request.plot).astype("<f4", copy=False).tobytes()


def summarize_selection(explorer: Explorer, request: SummaryRequest) -> dict[str, Any]:
    """Return the selection as a base64 bit mask, with its aggregates and one page of its gallery."""
    table = explorer.table
    mask = explorer.compute_mask(request.selection)
    summary = explorer.summarize(mask)
    ordered_indices = explorer.reorder_images(summary, request.order)
    # A verdict can shrink the selection, so that the requested page no longer exists.
    start_index = request.start_index if request.start_index < len(ordered_indices) else 0
    page_indices = ordered_indices[start_index : start_index + request.tile_count].tolist()
    percentiles = explorer.pool.compute_percentiles(table.detector)
    return {
        "mask": base64.b64encode(np.packbits(mask, bitorder="little")).decode(),
        "count": len(ordered_indices),
        "threshold": table.threshold,
        "purity": summary.purity,
        "histogram": {"edges": table.histogram_edges.tolist(), "counts": summary.histogram_counts.tolist()},
        "detection": _serialize_detection(summary.detection) if summary.detection else None,
        "columns": _serialize_columns(explorer, summary),
        "startIndex": start_index,
        "tiles": [serialize_pool_tile(explorer, index, f"{percentiles[index]:.1f}%") for index in page_indices],
    }


def _serialize_detection(detection: DetectionSummary) -> dict[str, Any]:
    return {
        "metrics": detection.metrics,
        "completedWith": detection.completed_with,
        "points": detection.points.tolist(),
        "operatingPoint": detection.operating_point,
    }


def _serialize_columns(explorer: Explorer, summary: SelectionSummary) -> list[dict[str, Any]]:
    columns = []
    for name, counts in summary.counts_by_column.items():
        column = explorer.get_column(name)
        label_indices = _find_most_frequent_labels(counts.sum(axis=1))
        labels = [column.labels[index] for index in label_indices]
        bars = {"labels": labels, "counts": counts[label_indices].tolist()}
        columns.append({"name": name, "isOrdered": column.is_ordered, **bars})
    return columns


def _find_most_frequent_labels(image_counts: Array) -> list[int]:
    """Return the indices of the `MAX_BAR_COUNT` largest `image_counts`, in ascending order."""
    return sorted(np.argsort(-image_counts, stable=True)[:MAX_BAR_COUNT].tolist())


def convert_threshold(explorer: Explorer, request: ThresholdRequest) -> dict[str, Any]:
    """Return the percentage of ID images at or below `request.score`."""
    percent = 100 * analysis.compute_true_negative_rate(explorer.pool, explorer.table.detector, request.score)
    # Round down, since any higher rate would move the threshold past one more image.
    step_count = math.floor(percent * _PASSING_STEPS_PER_PERCENT + _ROUNDING_TOLERANCE)
    return {"passing": step_count / _PASSING_STEPS_PER_PERCENT}


def list_worst_slices(explorer: Explorer, request: ExplorerRequest) -> dict[str, Any]:
    """Return each significant slice's sentence, and the column values that select its images."""
    pool = explorer.pool
    false_alarm_rate = (100 - request.passing) / 100
    slices = []
    for row in analysis.find_worst_slices(pool, explorer.table.detector, false_alarm_rate).to_dict("records"):
        set_name = pool.name if row["error"] == "miss" else pool.id_set.name
        slices.append({"sentence": row["sentence"], "values": {"set": [set_name], row["column"]: [row["value"]]}})
    return {"slices": slices}


def list_image_ids(explorer: Explorer, request: SelectionRequest) -> dict[str, Any]:
    """Return the verdict keys of the selected audit images."""
    return {"imageIds": explorer.list_image_ids(explorer.compute_mask(request.selection))}
