"""Tolerant parsing of text files, paths and delimited tables that users and spreadsheets write."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from oodscope.runtime.errors import DataError

_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 50

# Maps each column name to the normalised headings that it can have in a file, in order of preference.
HeadingsByColumn = Mapping[str, Sequence[str]]


class ReadablePath(Protocol):
    """A path on disk or in an archive."""

    def read_bytes(self) -> bytes:
        """Return the contents of the file."""

    def is_file(self) -> bool:
        """Return whether the path names an existing file."""

    def __truediv__(self, other: str | Path, /) -> Self: ...


def read_text(path: ReadablePath) -> str:
    """Decode `path` by its byte-order mark, or else as UTF-8 or Windows-1252, and normalise its line endings."""
    from bs4 import UnicodeDammit

    data = path.read_bytes() or b"\n"  # UnicodeDammit logs empty input as undecodable.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return re.sub(r"\r+\n?", "\n", text or "")


def normalize_nfc(name: str) -> str:
    """Return `name` in Unicode NFC. macOS stores "é" as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def resolve_user_path[PathT: ReadablePath](text: str, base_directory: PathT) -> PathT:
    """Resolve `text`, which may have `~` or Windows separators, against `base_directory`."""
    path = Path(text.strip().replace("\\", "/"))
    try:
        return base_directory / path.expanduser()
    except RuntimeError:  # "~name" is an ordinary file name if there is no such user.
        return base_directory / text


def find_existing_file[PathT: ReadablePath](text: str, base_directory: PathT) -> PathT | None:
    """Return the file that `text` names relative to `base_directory`, in Unicode NFC or NFD, or None."""
    for form in ("NFC", "NFD"):
        path = resolve_user_path(unicodedata.normalize(form, text), base_directory)
        if path.is_file():
            return path
    return None


class UntypedCells(list[str]):
    """A column of a file format that has no types, such as CSV, so that its text may stand for numbers."""


@dataclass(frozen=True)
class DelimitedTable:
    """The data rows of a delimited file, stored by column."""

    line_numbers: list[int]
    # The requested columns that the file has.
    columns: dict[str, list[str]]
    # Every column, under its heading as written in the file.
    columns_by_heading: dict[str, list[str]]


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


def read_table(path: ReadablePath, headings_by_column: HeadingsByColumn, required_column: str) -> DelimitedTable:
    """Read the columns in `headings_by_column` from the file at `path`, detecting its delimiter.

    The header must contain `required_column`. Rows above it, such as a title, and repeats of it are skipped.
    """
    header, *rows = _parse_from_header(path, headings_by_column, required_column)
    headings = _normalize_headings(header)
    data_rows = [row for row in rows if _normalize_headings(row) != headings]
    for row in data_rows:
        if any(row.cells[len(headings) :]):
            raise DataError(
                f"{path}, line {row.line_number}: {len(row.cells)} cells under {len(headings)} headings. "
                "Put quotes around a value that contains the delimiter."
            )
    all_columns = [_get_column(data_rows, index) for index in range(len(headings))]
    columns = {}
    for column, accepted_headings in headings_by_column.items():
        heading = next((heading for heading in accepted_headings if heading in headings), None)
        if heading is None:
            continue
        if headings.count(heading) > 1:
            raise DataError(f'{path} has two columns named "{heading}". Remove or rename one.')
        columns[column] = all_columns[headings.index(heading)]
    line_numbers = [row.line_number for row in data_rows]
    return DelimitedTable(line_numbers, columns, dict(zip(_number_repeats(header.cells), all_columns, strict=True)))


def _number_repeats(headings: list[str]) -> list[str]:
    """Append its column's rank among the repeats to each heading that a later column also has, as in "site (1)"."""
    return [
        f"{heading} ({headings[: index + 1].count(heading)})"
        if heading and heading in headings[index + 1 :]
        else heading
        for index, heading in enumerate(headings)
    ]


def normalize_heading(cell: str) -> str:
    """Return the letters and digits of `cell` in lower case, so that "File Name" equals "file_name"."""
    return re.sub(r"[\W_]+", "", cell).lower()


def _normalize_headings(row: _Row) -> list[str]:
    return [normalize_heading(cell) for cell in row.cells]


def _get_column(rows: list[_Row], index: int) -> list[str]:
    return [row.cells[index] if index < len(row.cells) else "" for row in rows]


def _parse_from_header(path: ReadablePath, headings_by_column: HeadingsByColumn, required_column: str) -> list[_Row]:
    """Return the rows from the header on. The delimiter and header are those that match the most headings."""
    text = read_text(path)
    candidates = []
    for delimiter in _DELIMITERS:
        rows = _parse_rows(path, text, delimiter)
        for row_index, row in enumerate(rows[:_MAX_HEADER_SEARCH_ROWS]):
            headings = _normalize_headings(row)
            if not set(headings).isdisjoint(headings_by_column[required_column]):
                match_count = sum(heading in names for names in headings_by_column.values() for heading in headings)
                candidates.append((match_count, row_index, rows))
    if candidates:
        _, header_index, rows = max(candidates, key=lambda candidate: (candidate[0], -candidate[1]))
        return rows[header_index:]
    first_line = textwrap.shorten(text.strip().partition("\n")[0], 200, placeholder=" ...")
    if not first_line:
        raise DataError(f"{path} is empty.")
    raise DataError(
        f'{path} has no column named "{required_column}". Its first line is "{first_line}". '
        "Add a header row with that heading."
    )


def _parse_rows(path: ReadablePath, text: str, delimiter: str) -> list[_Row]:
    """Split `text` into rows of stripped cells, without blank rows."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, list(map(str.strip, cells))) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}.") from error
    return [row for row in rows if any(row.cells)]
