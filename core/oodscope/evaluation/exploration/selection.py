"""A selection: a serialisable predicate on the rows of an `ExplorerTable`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from oodscope.display.selection import find_points_in_polygon
from oodscope.evaluation.binning import BinnedColumn
from oodscope.evaluation.exploration.table import ExplorerTable
from oodscope.runtime.errors import InvalidInputError, format_suggestion
from oodscope.runtime.lazy_array import Array


@dataclass(frozen=True)
class ProjectionPlot:
    """The UMAP projection of a pool's images under one `model` and `seed`."""

    model: str
    seed: int


@dataclass(frozen=True)
class PercentilePlot:
    """A plot of each image's score percentile under the detector `first` (x) against that under `second` (y)."""

    first: str
    second: str


type ScatterPlot = ProjectionPlot | PercentilePlot


@dataclass(frozen=True)
class Lasso:
    """A polygon in `plot`, whose `vertices` are (x, y) pairs in data coordinates."""

    plot: ScatterPlot
    vertices: list[tuple[float, float]]


@dataclass(frozen=True)
class Selection:
    """The images that satisfy every one of these conditions.

    Attributes:
        values: The accepted bin labels of each filtered column, by the column's name.
        scores: The inclusive lower and upper bounds of the score. None leaves that end open.
        lassos: Polygons that must contain the image's point.
    """

    values: dict[str, list[str]] = field(default_factory=dict)
    scores: tuple[float | None, float | None] = (None, None)
    lassos: list[Lasso] = field(default_factory=list)


def compute_selection_mask(
    table: ExplorerTable, selection: Selection, get_points: Callable[[ScatterPlot], Array]
) -> Array:
    """Return whether each row of `table` is in `selection`. `get_points` returns a plot's points, shape (n_rows, 2)."""
    mask = np.ones(len(table.pool), bool)
    for column_name, labels in selection.values.items():
        mask &= _match_labels(get_column(table, column_name), column_name, labels)
    min_score, max_score = selection.scores
    # A Python float would be rounded to the scores' type before the comparison.
    if min_score is not None:
        mask &= table.scores >= np.float64(min_score)
    if max_score is not None:
        mask &= table.scores <= np.float64(max_score)
    for lasso in selection.lassos:
        is_inside = np.zeros(len(mask), bool)
        is_inside[find_points_in_polygon(get_points(lasso.plot), lasso.vertices)] = True
        mask &= is_inside
    return mask


def get_column(table: ExplorerTable, column_name: str) -> BinnedColumn:
    """Return the column `column_name` of `table`, or raise `InvalidInputError`."""
    if column_name not in table.columns:
        suggestion = format_suggestion(column_name, table.columns)
        raise InvalidInputError(f'The images have no column "{column_name}". {suggestion}')
    return table.columns[column_name]


def _match_labels(column: BinnedColumn, column_name: str, labels: list[str]) -> Array:
    is_accepted = np.zeros(len(column.labels), bool)
    for label in labels:
        if label not in column.labels:
            suggestion = format_suggestion(label, column.labels)
            raise InvalidInputError(f'Column "{column_name}" has no value "{label}". {suggestion}')
        is_accepted[column.labels.index(label)] = True
    return is_accepted.take(column.codes)
