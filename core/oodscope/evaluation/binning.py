"""The division of a column into bins, which the metrics by column, the slice search and the dashboard's bars share."""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype

from oodscope.data.metadata import format_as_text
from oodscope.runtime.errors import InvalidInputError, format_suggestion
from oodscope.runtime.lazy_array import Array

MISSING_LABEL = "(missing)"
QUANTILE_BIN_COUNT = 5
MAX_DATE_BIN_COUNT = 16
# Numbers get one bin per value if they have at most this many distinct values.
MAX_DISTINCT_NUMBERS = 12
# Integers, such as camera numbers, also do up to this many values, if the values have enough rows on average.
MAX_DISTINCT_INTEGERS = 64
MIN_ROWS_PER_INTEGER = 10
# Rounding a bin edge may move this fraction of a bin's rows.
_EDGE_TOLERANCE = 0.1
_MAX_FLOAT_DIGITS = 17
_MAX_NATURALLY_SORTED_LABELS = 10_000
_DATE_FREQUENCIES = ("min", "h", "D", "W", "M", "Q", "Y")


@dataclass(frozen=True, eq=False)
class BinnedColumn:
    """A column in which each row belongs to exactly one bin, and no bin is empty.

    Attributes:
        codes: Each row's index into `labels`, shape (n_rows,).
        labels: The distinct name of each bin, in ascending order, with `MISSING_LABEL` last if any value is missing.
        is_ordered: Whether the bins are ranges of numbers or dates, as opposed to categories.
    """

    codes: Array
    labels: list[str]
    is_ordered: bool

    def get_mask(self, label: str) -> Array:
        """Return whether each row is in the bin `label`, shape (n_rows,)."""
        if label not in self.labels:
            raise InvalidInputError(f'The column has no value "{label}". {format_suggestion(label, self.labels)}')
        return self.codes == self.labels.index(label)


def bin_column(values: pd.Series) -> BinnedColumn:
    """Divide `values` into bins: text by value, numbers by quantile unless they are few, and dates by calendar period.

    A range includes its lower edge and excludes its upper edge. Empty text counts as missing.
    """
    is_date = is_datetime64_any_dtype(values)
    is_number = is_numeric_dtype(values) and not is_bool_dtype(values)
    if not is_date and not is_number:
        values = values.astype("str")
        values = values.mask(values.isin(["", MISSING_LABEL]))
    is_present = values.notna().to_numpy()
    present_values = values[is_present]
    is_ordered = is_date or (is_number and not _is_discrete(present_values))
    if is_date:
        present_codes, labels = _bin_dates(present_values)
    elif is_ordered:
        present_codes, labels = _bin_numbers(present_values.to_numpy(float))
    else:
        present_codes, labels = _bin_categories(present_values, is_number)
    codes = np.full(len(values), len(labels), np.int32)
    codes[is_present] = present_codes
    codes.flags.writeable = False
    return BinnedColumn(codes, labels if is_present.all() else [*labels, MISSING_LABEL], is_ordered)


def _is_discrete(numbers: pd.Series) -> bool:
    distinct_numbers = np.asarray(numbers.unique(), float)
    if len(distinct_numbers) <= MAX_DISTINCT_NUMBERS:
        return True
    max_integer_count = min(MAX_DISTINCT_INTEGERS, len(numbers) / MIN_ROWS_PER_INTEGER)
    return len(distinct_numbers) <= max_integer_count and bool((distinct_numbers == distinct_numbers.round()).all())


def _bin_categories(values: pd.Series, is_number: bool) -> tuple[Array, list[str]]:
    codes, categories = pd.factorize(values, sort=True)
    labels = format_as_text(pd.Series(categories)).tolist()
    if is_number or len(labels) > _MAX_NATURALLY_SORTED_LABELS:
        return codes, labels
    order = sorted(range(len(labels)), key=lambda index: _get_natural_sort_key(labels[index]))
    return np.argsort(order)[codes], [labels[index] for index in order]


def _get_natural_sort_key(label: str) -> list[tuple[int, str]]:
    """Return a key under which "camera 2" precedes "camera 10"."""
    parts = re.split(r"([0-9]+)", label.casefold())
    return [(len(part.lstrip("0")), part.lstrip("0")) if index % 2 else (0, part) for index, part in enumerate(parts)]


def _bin_dates(dates: pd.Series) -> tuple[Array, list[str]]:
    """Bin `dates` by the shortest calendar period that gives at most `MAX_DATE_BIN_COUNT` bins."""
    date_codes, distinct_dates = pd.factorize(dates.dt.tz_localize(None).dt.floor("min"))
    has_times = (distinct_dates != distinct_dates.normalize()).any()
    for frequency in _DATE_FREQUENCIES if has_times else _DATE_FREQUENCIES[_DATE_FREQUENCIES.index("D") :]:
        periods = distinct_dates.to_period(frequency)
        if periods.nunique() <= MAX_DATE_BIN_COUNT:
            break
    period_codes, distinct_periods = pd.factorize(periods, sort=True)
    return period_codes[date_codes], [str(period).replace("/", " to ") for period in distinct_periods]


def _bin_numbers(numbers: Array) -> tuple[Array, list[str]]:
    """Bin `numbers`, which have at least two distinct values, at rounded quantiles."""
    sorted_numbers = np.sort(numbers)
    # If the minimum fills a quantile, the next value is the edge, so that the first bin is not empty.
    first_above_minimum = np.searchsorted(sorted_numbers, sorted_numbers[0], side="right")
    quantile_indices = np.arange(1, QUANTILE_BIN_COUNT) * len(numbers) // QUANTILE_BIN_COUNT
    quantiles = np.unique(sorted_numbers[np.maximum(quantile_indices, first_above_minimum)])
    rounded_edges = np.array([_round_edge(quantile, sorted_numbers) for quantile in quantiles])
    _, distinct_indices = np.unique(np.searchsorted(sorted_numbers, rounded_edges), return_index=True)
    edges = rounded_edges[distinct_indices]
    edge_texts = [repr(edge).removesuffix(".0") for edge in edges.tolist()]
    inner_labels = [f"{low} to <{high}" for low, high in pairwise(edge_texts)]
    return np.searchsorted(edges, numbers, side="right"), [f"<{edge_texts[0]}", *inner_labels, f"≥{edge_texts[-1]}"]


def _round_edge(edge: float, sorted_numbers: Array) -> float:
    """Round `edge` to the fewest significant digits at which it divides `sorted_numbers` about as before."""
    lower_count = np.searchsorted(sorted_numbers, edge)
    max_moved_count = _EDGE_TOLERANCE * len(sorted_numbers) / QUANTILE_BIN_COUNT
    for digit_count in range(1, _MAX_FLOAT_DIGITS):
        rounded_edge = float(f"{edge:.{digit_count}g}")
        rounded_lower_count = np.searchsorted(sorted_numbers, rounded_edge)
        if abs(rounded_lower_count - lower_count) <= max_moved_count and 0 < rounded_lower_count < len(sorted_numbers):
            return rounded_edge
    return edge
