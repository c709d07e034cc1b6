"""The colour of each image's point under one of the Explorer's columns."""

import base64
from typing import Any

import numpy as np

from oodscope.api import AGREEMENT_COLUMN, MISSING_LABEL, OUTCOME_COLUMN, PURITY_COLUMN, BinnedColumn, Explorer
from oodscope_dashboard.figures.scatters import SEQUENTIAL_COLORS, interpolate_sequential_colors, list_category_colors
from oodscope_dashboard.figures.style import ID_COLOR, NEUTRAL_COLOR, OOD_COLOR, ROLE_COLORS
from oodscope_dashboard.server.explorer.requests import ColorsRequest

# The less frequent values of a column share one colour.
MAX_COLOR_COUNT = 40
_PALE_ID_COLOR = "#8fc1e3"
_PALE_OOD_COLOR = "#e9bd85"
# Points with these colours are drawn beneath the others.
_BACKGROUND_COLORS = (NEUTRAL_COLOR, _PALE_ID_COLOR, _PALE_OOD_COLOR)
# In the order of each column's labels.
_ERROR_COLORS = (_PALE_ID_COLOR, "#3d55ee", "#e03400", _PALE_OOD_COLOR)
_AUDIT_OUTCOME_COLORS = (_PALE_ID_COLOR, "#3d55ee", _PALE_OOD_COLOR, "#e03400")
_AGREEMENT_COLORS = (_PALE_ID_COLOR, "#009e73", "#aa4499", _PALE_OOD_COLOR)
_VERDICT_COLORS = (_PALE_OOD_COLOR, "#3d55ee", "#e03400", "#009e73", _PALE_ID_COLOR)


def assign_colors(explorer: Explorer, request: ColorsRequest) -> dict[str, Any]:
    """Return a legend, and each image's index into it as one base64 byte. The label of "other values" is None."""
    column = explorer.get_column(request.column)
    image_counts = np.bincount(column.codes, minlength=len(column.labels))
    label_indices = np.sort(np.argsort(-image_counts, stable=True)[:MAX_COLOR_COUNT])
    labels: list[str | None] = [column.labels[index] for index in label_indices]
    colors = _choose_colors(explorer, request.column, column, len(labels))
    legend_indices = np.full(len(column.labels), len(labels), np.uint8)
    legend_indices[label_indices] = np.arange(len(labels))
    if len(labels) < len(column.labels):
        labels.append(None)
        colors.append(NEUTRAL_COLOR)
    legend = []
    for label, color in zip(labels, colors, strict=True):
        point_color = NEUTRAL_COLOR if label == MISSING_LABEL else color
        legend.append({"label": label, "color": point_color, "isBackground": point_color in _BACKGROUND_COLORS})
    return {"legend": legend, "codes": base64.b64encode(legend_indices.take(column.codes).tobytes()).decode()}


def _choose_colors(explorer: Explorer, column_name: str, column: BinnedColumn, color_count: int) -> list[str]:
    has_ood_labels = explorer.pool.has_ood_labels
    fixed_colors = {
        "set": (ID_COLOR, OOD_COLOR if has_ood_labels else ROLE_COLORS["audit"]),
        "verdict": _VERDICT_COLORS,
        OUTCOME_COLUMN: _ERROR_COLORS if has_ood_labels else _AUDIT_OUTCOME_COLORS,
        AGREEMENT_COLUMN: _AGREEMENT_COLORS,
        PURITY_COLUMN: SEQUENTIAL_COLORS[::-1],
    }
    if column_name in fixed_colors:
        return list(fixed_colors[column_name])
    return interpolate_sequential_colors(color_count) if column.is_ordered else list_category_colors(color_count)
