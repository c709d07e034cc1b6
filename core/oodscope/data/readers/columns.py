"""Detection of a table's path and label columns. All headings here are in the form of `normalize_heading`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from oodscope.data.text import normalize_heading
from oodscope.runtime.errors import ConfigError, format_suggestion

PATH_HEADINGS = ("path", "paths", "filepath", "imagepath", "imgpath", "filename", "file", "image")
# Kaggle's headings for an image name, which often has no directory and no suffix.
IMAGE_ID_HEADINGS = (
    "imageid",
    "imgid",
    "imagename",
    "imgname",
    "img",
    "imagefile",
    "fname",
    "fileid",
    "idcode",
    "id",
    "name",
)
LABEL_HEADINGS = (
    "label",
    "finelabel",
    "labels",
    "class",
    "classname",
    "category",
    "target",
    "classid",
    "cls",
    "categoryid",
)
# A column with one of these headings is the label even if other candidates disagree with it.
_PREFERRED_LABEL_HEADINGS = LABEL_HEADINGS[:2]
_NON_LABEL_HEADINGS = {
    "",
    "width",
    "height",
    "size",
    "format",
    "split",
    "date",
    "note",
    "notes",
    "comment",
    "caption",
    "text",
}

_ACQUISITION_HEADING = re.compile(
    r"(?:camera|device|sensor|scanner|site|location|station|hospital|operator|batch|year|month|day|time|timestamp)"
    r"(?:id|name|number|model)?"
)


def find_columns(headings: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Return the `columns` that match one of the normalised `headings`, in the order of `headings`."""
    return [column for heading in headings for column in columns if normalize_heading(column) == heading]


def can_be_label(column: str) -> bool:
    """Return whether the heading `column` can be that of a label, which "width" and "caption" cannot."""
    return normalize_heading(column) not in _NON_LABEL_HEADINGS


def describes_acquisition(column: str) -> bool:
    """Return whether the heading `column` says how, where or when an image was taken, as "camera" does."""
    return bool(_ACQUISITION_HEADING.fullmatch(normalize_heading(column)))


def list_redundant_label_columns(label_column: str | None) -> list[str]:
    """Return `label_column` if its heading only says "label". Any other, such as "species", is also metadata."""
    return find_columns(LABEL_HEADINGS, [label_column] if label_column else [])


def have_same_partition(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether the labels `first` and `second` are equal up to a renaming of the classes."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


@dataclass(frozen=True)
class LabelColumnSelector:
    """The policy that selects a table's label column."""

    # The set's `labels` key: a column name, an empty string for no labels, or None for detection.
    configured_column: str | None = None
    # Whether results depend on the labels. If not, ambiguous labels are dropped instead of raising an error.
    is_required: bool = True
    # Whether a column of repeated values can be the label, whatever its heading.
    allows_inference: bool = True

    def use_fallback_column(self, column: str) -> LabelColumnSelector:
        """Return a selector that defaults to `column`, a table's only candidate, even if its values do not repeat."""
        if self.configured_column is None and can_be_label(column):
            return replace(self, configured_column=column)
        return self

    def find_list_column(self, scalar_columns: Sequence[str], list_columns: Sequence[str]) -> str | None:
        """Return the one of `list_columns` that holds the labels, unless one of `scalar_columns` does."""
        headings = LABEL_HEADINGS if self.configured_column is None else [normalize_heading(self.configured_column)]
        if self.configured_column == "" or find_columns(headings, scalar_columns):
            return None
        return next(iter(find_columns(headings, list_columns)), None)

    def select_column(
        self, file: PurePath, columns: Sequence[str], read_column: Callable[[str], Sequence[Any]]
    ) -> str | None:
        """Return the label column, or None. `columns` must exclude those of images, paths and features."""
        if self.configured_column == "":
            return None
        if self.configured_column:
            if matches := find_columns([normalize_heading(self.configured_column)], columns):
                return matches[0]
            suggestion = format_suggestion(self.configured_column, columns)
            raise ConfigError(f'{file} has no column "{self.configured_column}". {suggestion}')
        candidates = find_columns(LABEL_HEADINGS, columns)
        if candidates and normalize_heading(candidates[0]) in _PREFERRED_LABEL_HEADINGS:
            return candidates[0]
        if not candidates and self.allows_inference:
            candidates = [
                column for column in columns if can_be_label(column) and has_repeated_values(read_column(column))
            ]
        if not candidates:
            return None
        if all(have_same_partition(read_column(candidates[0]), read_column(other)) for other in candidates[1:]):
            return candidates[0]
        if not self.is_required:
            return None
        # Adding a camera or a site to a table must not change its labels.
        content_columns = [column for column in candidates if not describes_acquisition(column)]
        if len(content_columns) == 1:
            return content_columns[0]
        raise ConfigError(
            f"{file} has several columns that could be the label: {', '.join(candidates)}. Choose one, as in "
            f'{{ path = "...", labels = "{candidates[0]}" }}, or none with labels = "".'
        )


def has_repeated_values(values: Sequence[Any]) -> bool:
    """Return whether `values` repeat as class labels do, unlike identifiers and measurements."""
    return 1 < len(set(values)) <= len(values) / 2
