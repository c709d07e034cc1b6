"""One label for each image, from a table that may have several rows or several label columns for an image."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import PurePath

from oodscope.data.class_names import normalize_class_name
from oodscope.data.readers.columns import (
    LABEL_HEADINGS,
    LabelColumnSelector,
    can_be_label,
    describes_acquisition,
    find_columns,
    has_repeated_values,
    have_same_partition,
    list_redundant_label_columns,
)
from oodscope.data.source import UNLABELED, to_label_names
from oodscope.data.text import normalize_heading
from oodscope.runtime.errors import DataError

Columns = Mapping[str, list[str]]

# Maps the minus sign and the no-break spaces to their ASCII forms.
_TO_ASCII = str.maketrans("\u2212\u00a0\u202f", "-  ")
_BOX_HEADING = re.compile(r"(?:b?box)?(?:[xy](?:min|max|center|[012])?|c[xy]|w|h|left|top|right|bottom)")
_INDICATOR_CELL = re.compile(r"[01](?:[.,]0+)?(?:e\+0+)?", re.IGNORECASE)
_SPREADSHEET_INTEGER = re.compile(r"^(-?\d+)[.,]0{1,2}$")
_BOX_LIST_HEADINGS = ("bbox", "bboxes", "box", "boxes", "objects")
# A table is multi-label if at least this fraction of its images have several labels. Below it, they are errors.
_MIN_MULTI_LABEL_FRACTION = 0.1


@dataclass(frozen=True)
class RowLabels:
    """The labels in each row of a table."""

    labels: Sequence[Sequence[str]]
    # Whether the format allows an image any number of labels, as lists, indicator columns and bounding boxes do.
    is_multi_label_format: bool = False
    has_boxes: bool = False
    # The scalar columns that hold the labels or the boxes, and are therefore not metadata.
    annotation_columns: Sequence[str] = ()
    # The one scalar column that the labels come from, if there is one.
    label_column: str | None = None


@dataclass(frozen=True)
class ImageLabels:
    """One label for each distinct image, and notes on the annotations that are not used."""

    labels: Mapping[str, str]
    notes: Sequence[str] = ()
    # The table's `RowLabels.annotation_columns`.
    annotation_columns: Sequence[str] = ()


def normalize_labels(labels: Iterable[str]) -> list[str]:
    """Undo spreadsheet formatting, which writes the class 3 as 3.0 or 3,0."""
    stripped_labels = (label.translate(_TO_ASCII).strip() for label in labels)
    return to_label_names(_SPREADSHEET_INTEGER.sub(r"\1", label) for label in stripped_labels)


def read_row_labels(
    file: PurePath,
    paths: list[str],
    columns: Columns,
    list_columns: Mapping[str, list[list[str]]],
    selector: LabelColumnSelector,
) -> RowLabels:
    """Read the labels of `paths` from the scalar `columns` or the `list_columns`, neither of which has the paths."""
    box_columns = _find_box_columns([*columns, *list_columns])
    has_boxes = bool(box_columns)
    if list_column := selector.find_list_column(list(columns), list(list_columns)):
        labels = [normalize_labels(cell) for cell in list_columns[list_column]]
        return RowLabels(labels, is_multi_label_format=True, has_boxes=has_boxes, annotation_columns=box_columns)
    candidates = list(columns)
    if selector.configured_column is None and not find_columns(LABEL_HEADINGS, candidates):
        candidates = [name for name in candidates if name not in box_columns and can_be_label(name)]
        candidate_columns = {name: columns[name] for name in candidates}
        one_hot_labels = _decode_indicators(candidate_columns) if selector.allows_inference else None
        if one_hot_labels:
            # Indicators that are not one-hot, such as `is_night` and `has_flash`, give no labels and are metadata.
            is_one_hot = all(len(labels) == 1 for labels in one_hot_labels)
            indicator_columns = [name for name in candidates if is_one_hot and _is_indicator(columns[name])]
            return RowLabels(
                one_hot_labels,
                is_multi_label_format=True,
                has_boxes=has_boxes,
                annotation_columns=[*box_columns, *indicator_columns],
            )
        # Where an image has several rows, its identifiers repeat as a class would.
        normalized_paths = list(map(os.path.normpath, paths))
        candidates = [name for name in candidates if not have_same_partition(normalized_paths, columns[name])]
    column = selector.select_column(file, candidates, columns.__getitem__)
    cells = [UNLABELED] * len(paths) if column is None else normalize_labels(columns[column])
    return RowLabels(
        [[cell] for cell in cells],
        is_multi_label_format=has_boxes,
        has_boxes=has_boxes,
        annotation_columns=[*box_columns, *list_redundant_label_columns(column)],
        label_column=column,
    )


def merge_row_labels(
    file: PurePath, images: Sequence[str], rows: RowLabels, selector: LabelColumnSelector
) -> ImageLabels:
    """Merge the rows of each image. A multi-label table gives no labels at all, to avoid a partly labelled set."""
    label_sets: dict[str, set[str]] = {image: set() for image in images}
    for image, labels in zip(images, rows.labels, strict=True):
        label_sets[image].update(set(labels) - {UNLABELED})
    notes = [format_box_note(file.name)] if rows.has_boxes else []
    if rows.label_column and selector.configured_column is None and describes_acquisition(rows.label_column):
        notes.append(
            f'The classes are the values of "{rows.label_column}" in {file.name}. To use that column only as metadata, '
            'give the set labels = "".'
        )
    if len(label_sets) < len(images):
        notes.append(f"{file.name} lists {len(label_sets):,} images in {len(images):,} rows. Each is read once.")
    class_counts = {image: len(set(map(normalize_class_name, labels))) for image, labels in label_sets.items()}
    conflicts = [image for image, class_count in class_counts.items() if class_count > 1]
    is_multi_label = rows.is_multi_label_format or len(conflicts) >= _MIN_MULTI_LABEL_FRACTION * len(label_sets)
    if conflicts and not is_multi_label and selector.is_required:
        first_label, second_label, *_ = sorted(label_sets[conflicts[0]])
        raise DataError(f'{file} labels "{conflicts[0]}" both "{first_label}" and "{second_label}". Keep one.')
    irregular_count = sum(class_count != 1 for class_count in class_counts.values())
    if conflicts or (rows.is_multi_label_format and 0 < irregular_count < len(label_sets)):
        notes.append(_format_multi_label_note(file.name, irregular_count, len(label_sets)))
        return ImageLabels(dict.fromkeys(label_sets, UNLABELED), notes, rows.annotation_columns)
    label_by_image = {image: min(labels, default=UNLABELED) for image, labels in label_sets.items()}
    return ImageLabels(label_by_image, notes, rows.annotation_columns)


def format_box_note(annotation_name: str) -> str:
    """Return the note that the bounding boxes in `annotation_name` are ignored."""
    return f"The bounding boxes in {annotation_name} are not used: each image is scored as a whole."


def _format_multi_label_note(file_name: str, irregular_count: int, image_count: int) -> str:
    return (
        f"{file_name} gives {irregular_count:,} of {image_count:,} images several labels or none, so no labels are "
        "used and none are checked."
    )


def _find_box_columns(names: Sequence[str]) -> list[str]:
    coordinate_columns = [name for name in names if _BOX_HEADING.fullmatch(normalize_heading(name))]
    size_columns = find_columns(["width", "height"], names)
    # One column named "y" is a label, and not a coordinate.
    has_coordinates = len(coordinate_columns) >= 2 and len(coordinate_columns) + len(size_columns) >= 4
    return find_columns(_BOX_LIST_HEADINGS, names) + (coordinate_columns if has_coordinates else [])


def _is_indicator(cells: Sequence[str]) -> bool:
    return all(map(_INDICATOR_CELL.fullmatch, set(cells)))


def _decode_indicators(columns: Columns) -> list[list[str]] | None:
    """Return the names of the columns that hold 1 in each row, if 0/1 indicators are the only labels in `columns`."""
    indicators = {}
    for name, cells in columns.items():
        if _is_indicator(cells):
            indicators[name] = [cell.startswith("1") for cell in cells]
        elif has_repeated_values(cells):
            return None
    if len(indicators) < 2:
        return None
    class_names = normalize_labels(indicators)
    return [list(compress(class_names, row)) for row in zip(*indicators.values(), strict=True)]
