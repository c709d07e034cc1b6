"""Conversion of a source's metadata columns to typed pandas columns, and their concatenation across sets.

A conversion never guesses: a column stays text unless all its cells have one unambiguous reading.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_datetime64_any_dtype, is_scalar

from oodscope.data.source import MetadataColumns
from oodscope.data.text import UntypedCells, normalize_nfc

# These mean "missing" among numbers, dates and booleans. In a text column they are values: "NA" is also Namibia.
_MISSING_MARKERS = ("na", "n/a", "nan", "nat", "null", "none", "-", "?", "#n/a", "#div/0!", "#value!", "#ref!", "#num!")
# No pattern accepts a leading zero or a leading plus sign, which mark an identifier.
_INTEGER = r"-?(?:0|[1-9][0-9]*)"
_DECIMAL = rf"(?:{_INTEGER}(?:\.[0-9]+)?|-?\.[0-9]+)(?:[eE][-+][0-9]+)?|-?[iI]nf"
_DECIMAL_WITH_COMMA = rf"{_INTEGER}(?:,[0-9]+)?(?:[eE][-+][0-9]+)?"
_THOUSANDS_WITH_COMMA = r"-?[1-9][0-9]{0,2},[0-9]{3}"
_THOUSANDS_WITH_POINT = r"-?[1-9][0-9]{0,2}(?:\.[0-9]{3})?"
_MAX_EXACT_INTEGER_DIGITS = 15  # of a float64
_TIME = r"(?:[T ][0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?(?: ?(?:Z|[-+][0-9]{2}:?[0-9]{2}))?)?"
# The colons are those of EXIF timestamps.
_YEAR_FIRST_DATE = rf"^([0-9]{{4}})[-/:]([0-9]{{1,2}})[-/:]([0-9]{{1,2}})({_TIME})$"
_YEAR_LAST_DATE = rf"^([0-9]{{1,2}})[-/.]([0-9]{{1,2}})[-/.]([0-9]{{4}})({_TIME})$"
_MONTH_NAME = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_WITH_MONTH_NAME = rf"(?:[0-9]{{1,2}}[- ]{_MONTH_NAME}|{_MONTH_NAME} [0-9]{{1,2}},?)[- ][0-9]{{4}}"
# Each pattern, with the replacement that rewrites it as ISO 8601.
_DATE_READINGS = (
    (_YEAR_FIRST_DATE, r"\1-\2-\3\4"),
    (_YEAR_LAST_DATE, r"\3-\2-\1\4"),
    (_YEAR_LAST_DATE, r"\3-\1-\2\4"),
)
_DTYPE_BY_INFERRED_TYPE = {
    "integer": "Int64",
    "floating": "float64",
    "integer-na": "Int64",
    "mixed-integer-float": "float64",
    "decimal": "float64",
    "boolean": "boolean",
}
_DATE_TYPES = ("datetime64", "datetime", "date")
_UNNAMED_HEADING = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


def build_metadata_frame(columns: MetadataColumns, row_count: int) -> pd.DataFrame:
    """Return `columns` as a frame of Int64, float64, boolean, datetime and str columns.

    Columns that are unnamed, empty, binary or nested are omitted.
    """
    typed_columns = {}
    for name, values in columns.items():
        heading = normalize_nfc(str(name)).strip()
        column = None if _UNNAMED_HEADING.fullmatch(heading) else _convert_column(values)
        if column is not None and column.notna().any():
            typed_columns[heading] = column
    return pd.DataFrame(typed_columns, index=pd.RangeIndex(row_count))


def _convert_column(values: Any) -> pd.Series | None:
    """Return `values` with a dtype of `build_metadata_frame`, or None if they are not scalars."""
    if isinstance(values, UntypedCells):
        return _convert_text(pd.Series(values, dtype="str"), is_untyped=True)
    if getattr(values, "ndim", 1) != 1:
        return None
    # The object dtype keeps integers exact beside missing values.
    column = pd.Series(values, dtype=object if isinstance(values, list) else None).reset_index(drop=True)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if column.dtype == np.float32:  # Through text, so that 0.1 does not become 0.10000000149.
        column = pa.array(column).cast(pa.string()).cast(pa.float64()).to_pandas()
    inferred_type = infer_dtype(column.dropna())
    with suppress(OverflowError, TypeError, ValueError):  # A value beyond the dtype's range makes the column text.
        if inferred_type in _DTYPE_BY_INFERRED_TYPE:
            return column.where(column.notna(), np.nan).astype(_DTYPE_BY_INFERRED_TYPE[inferred_type])
        if inferred_type in _DATE_TYPES:
            return _to_utc_dates(column)
    if inferred_type != "string" and any(isinstance(cell, bytes) or not is_scalar(cell) for cell in column):
        return None
    return _convert_text(column.astype("str"), is_untyped=inferred_type != "string")


def _convert_text(cells: pd.Series, is_untyped: bool) -> pd.Series:
    """Parse `cells` as dates or, if their source gives them no single type (`is_untyped`), as numbers or booleans."""
    codes, distinct_cells = pd.factorize(cells)
    texts = pd.Series(distinct_cells, dtype="str").str.normalize("NFC").str.strip()
    texts = texts.mask(texts == "")
    present_texts = texts[texts.notna() & ~texts.str.lower().isin(_MISSING_MARKERS)]
    parsers = (_parse_numbers, _parse_booleans, _parse_dates) if is_untyped else (_parse_dates,)
    values = texts
    for parse in parsers if len(present_texts) else ():
        parsed_values = parse(present_texts)
        if parsed_values is not None:
            values = parsed_values
            break
    return values.reindex(codes).reset_index(drop=True)


def _parse_numbers(texts: pd.Series) -> pd.Series | None:
    """Return the distinct `texts` as numbers, or None if that is ambiguous or would lose information."""
    texts = texts.str.replace("\N{MINUS SIGN}", "-")
    with_comma = texts[texts.str.contains(",")]
    may_be_thousands = with_comma.str.fullmatch(_THOUSANDS_WITH_COMMA).all()
    has_decimal_commas = not may_be_thousands and texts.str.fullmatch(_DECIMAL_WITH_COMMA).all()
    if has_decimal_commas:
        texts = texts.str.replace(",", ".")
    if not texts.str.fullmatch(_DECIMAL).all():
        return None
    is_integer = texts.str.fullmatch(_INTEGER)
    if (texts[is_integer].str.len() > _MAX_EXACT_INTEGER_DIGITS).any():
        return None
    if is_integer.all():
        return texts.astype("Int64")
    # "1.200" beside "3" may be 1,200. A fixed number of decimal places would have given "3.000".
    if is_integer.any() and not has_decimal_commas and texts.str.fullmatch(_THOUSANDS_WITH_POINT).all():
        return None
    numbers = texts.astype("float64")
    # "1.1" beside "1.10" are versions, which the conversion would merge.
    return None if numbers[numbers % 1 != 0].duplicated().any() else numbers


def _parse_booleans(texts: pd.Series) -> pd.Series | None:
    lower_texts = texts.str.lower()
    return (lower_texts == "true").astype("boolean") if lower_texts.isin(["true", "false"]).all() else None


def _parse_dates(texts: pd.Series) -> pd.Series | None:
    """Return `texts` as dates if exactly one order of day and month fits all of them, and otherwise None."""
    readings = []
    if texts.str.fullmatch(_DATE_WITH_MONTH_NAME).all():
        with suppress(ValueError):
            readings.append(_to_utc_dates(pd.to_datetime(texts, format="mixed")))
    for pattern, replacement in _DATE_READINGS:
        if texts.str.match(pattern).all():
            with suppress(ValueError):
                readings.append(_to_utc_dates(texts.str.replace(pattern, replacement, regex=True)))
    return readings[0] if len(readings) == 1 else None


def _to_utc_dates(values: pd.Series) -> pd.Series:
    """Return `values` as datetimes without a time zone. Those that have one are converted to UTC."""
    return pd.to_datetime(values, format="ISO8601", utc=True).dt.tz_localize(None).dt.as_unit("us")


def concatenate_metadata(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Stack `frames`. A column that a frame lacks is missing there, and one whose types differ becomes text."""
    columns = {}
    for name in dict.fromkeys(name for frame in frames for name in frame):
        parts = {index: frame[name] for index, frame in enumerate(frames) if name in frame}
        dtypes = {str(part.dtype) for part in parts.values()}
        if dtypes == {"Int64", "float64"}:
            parts = {index: part.astype("float64") for index, part in parts.items()}
        elif len(dtypes) > 1:
            parts = {index: format_as_text(part) for index, part in parts.items()}
        empty_part = next(iter(parts.values())).iloc[:0]
        all_parts = [parts.get(index, empty_part).reindex(frame.index) for index, frame in enumerate(frames)]
        columns[name] = pd.concat(all_parts, ignore_index=True)
    return pd.DataFrame(columns, index=pd.RangeIndex(sum(map(len, frames))))


def format_as_text(column: pd.Series) -> pd.Series:
    """Return `column` as text, in which missing values stay missing and 3.0 is "3"."""
    texts = column.astype("str")
    if is_datetime64_any_dtype(column):
        return texts.str.removesuffix(" 00:00:00")
    return texts.str.removesuffix(".0") if column.dtype == "float64" else texts
