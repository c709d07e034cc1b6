"""The metadata of a table that lists images: one value for each image, from each of the table's further columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oodscope.data.text import UntypedCells

_MISSING_CELLS = ("", None)


@dataclass(frozen=True)
class TableMetadata:
    """The further `columns` of a table, and the image that each of its rows names."""

    row_images: Sequence[str]
    columns: Mapping[str, list[Any]]

    def select_images(self, images: Sequence[str]) -> dict[str, list[Any]]:
        """Return each column's value for each of `images`. It is None if the image has no row, or its rows differ."""
        if not self.columns or self.row_images == images:
            return dict(self.columns)
        rows_by_image = defaultdict(list)
        for row, image in enumerate(self.row_images):
            rows_by_image[image].append(row)
        row_groups = [rows_by_image[image] for image in images]
        return {name: _merge_rows(cells, row_groups) for name, cells in self.columns.items()}


def _merge_rows(cells: list[Any], row_groups: Sequence[Sequence[int]]) -> list[Any]:
    """Return the value that `cells` has in each of `row_groups`, or None if it has several or none."""
    merged_cells: list[Any] = UntypedCells() if isinstance(cells, UntypedCells) else []
    for rows in row_groups:
        values = {cells[row] for row in rows}.difference(_MISSING_CELLS)
        merged_cells.append(values.pop() if len(values) == 1 else None)
    return merged_cells
