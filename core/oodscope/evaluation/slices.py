"""The slices of a pool on which a detector misses more OOD images, or flags more ID images, than elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from oodscope.detectors import Detector
from oodscope.detectors.introspection import is_transductive
from oodscope.evaluation.binning import MISSING_LABEL
from oodscope.evaluation.image_columns import (
    bin_pool_column,
    check_column_name,
    list_column_names,
    list_slice_columns,
)
from oodscope.evaluation.statistics.proportions import compute_wilson_interval
from oodscope.evaluation.statistics.slice_search import ErrorSample, SignificantSlice, search_slices
from oodscope.evaluation.thresholds import compute_threshold
from oodscope.experiment import Pool
from oodscope.numerics.validation import check_fraction
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array

DEFAULT_FALSE_ALARM_RATE = 0.05
_DTYPE_BY_COLUMN = {
    **dict.fromkeys(["ood", "error", "column", "value"], "str"),
    **dict.fromkeys(["images", "errors"], "int64"),
    **dict.fromkeys(["rate", "rate_low", "rate_high", "rate_elsewhere", "p_value", "p_corrected"], "float64"),
    "sentence": "str",
}
_MAX_PERCENT_DECIMAL_PLACES = 3


@dataclass(frozen=True)
class _PoolSide:
    """The OOD images of `pool`, whose errors are misses, or its ID images, whose errors are false alarms."""

    pool: Pool
    is_ood: bool

    @property
    def rows(self) -> slice:
        return slice(self.pool.id_count, None) if self.is_ood else slice(self.pool.id_count)


def compute_threshold_errors(pool: Pool, detector: str | Detector | None, false_alarm_rate: float) -> Array:
    """Return whether each image of `pool` is a miss or a false alarm at the threshold for `false_alarm_rate`."""
    threshold = compute_threshold(pool, detector, 1 - false_alarm_rate)
    return (pool.scores(detector) > threshold) != pool.is_target


def find_worst_slices(
    pools: Pool | Sequence[Pool],
    detector: str | Detector | None = None,
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
    columns: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Find the values of the images' columns on which a detector makes significantly more errors than elsewhere.

    If no slice differs, the probability that any is returned is at most 5%. A slice whose errors are explained by its
    overlap with a more significant one is omitted.

    Args:
        pools: The pool of an OOD set, or the pools of several OOD sets under one model and seed.
        detector: A detector or its label. Default: the pool's default detector.
        false_alarm_rate: The fraction of ID images that the threshold flags. Default: 0.05.
        columns: The columns to search. Default: `list_slice_columns`.

    Returns:
        One row per significant slice, most significant first, or no rows. `ood` names the pool, and `error` is "miss"
        or "false alarm". The slice is the bin `value` of `bin_pool_column(pool, column)`. Of its OOD or ID `images`,
        `errors` are wrong, which is the fraction `rate`, with the 95% confidence bounds `rate_low` and `rate_high`.
        The other columns are `rate_elsewhere`, `p_value`, the Bonferroni-corrected `p_corrected`, and a `sentence`.

    Raises:
        InvalidInputError: If a pool holds an audit set, if `false_alarm_rate` is not between 0 and 1, if a column is
            unknown, or if `detector` is unknown or not supported by the model.
    """
    pools = [pools] if isinstance(pools, Pool) else pools
    _validate_search(pools, false_alarm_rate, columns)
    resolved_detector = pools[0].run.get_detector(detector)
    sides = [_PoolSide(pool, is_ood=True) for pool in pools]
    # An inductive detector has the same false alarms in every pool.
    id_pools = pools if is_transductive(resolved_detector) else pools[:1]
    sides += [_PoolSide(pool, is_ood=False) for pool in id_pools]

    samples = []
    for side in sides:
        pool = side.pool
        is_error = compute_threshold_errors(pool, resolved_detector, false_alarm_rate)
        names = list_slice_columns(pool) if columns is None else list_column_names(pool)
        selected_names = [name for name in names if columns is None or name in columns]
        codes_by_column = {name: bin_pool_column(pool, name).codes[side.rows] for name in selected_names}
        samples.append(ErrorSample(is_error[side.rows], codes_by_column))

    rows = []
    for result in search_slices(samples):
        side = sides[result.sample_index]
        row = _build_slice_row(result, side)
        has_several_pools = len(pools if side.is_ood else id_pools) > 1
        rows.append(row | {"sentence": _describe_slice(row, resolved_detector.label, has_several_pools)})
    return pd.DataFrame(rows, columns=list(_DTYPE_BY_COLUMN)).astype(_DTYPE_BY_COLUMN)


def _validate_search(pools: Sequence[Pool], false_alarm_rate: float, columns: Sequence[str] | None) -> None:
    check_fraction(false_alarm_rate, "false_alarm_rate")
    if not pools:
        raise InvalidInputError("Slices need a set that is known to be OOD. Add one under [data.ood].")
    if isinstance(columns, str):
        raise InvalidInputError(f'columns must be a list of names; got the string "{columns}". Pass ["{columns}"].')
    for pool in pools:
        pool.check_ood_labels()
        if pool.run is not pools[0].run:
            raise InvalidInputError(f"pools must share one model and seed; got {pools[0].title} and {pool.title}.")
    for column in columns or ():
        check_column_name(column, pools)


def _build_slice_row(result: SignificantSlice, side: _PoolSide) -> dict[str, Any]:
    rate = result.error_count / result.image_count
    rate_low, rate_high = compute_wilson_interval(np.array(rate), np.array(result.image_count))
    return {
        "ood": side.pool.name,
        "error": "miss" if side.is_ood else "false alarm",
        "column": result.column,
        "value": bin_pool_column(side.pool, result.column).labels[result.code],
        "images": result.image_count,
        "errors": result.error_count,
        "rate": rate,
        "rate_low": rate_low,
        "rate_high": rate_high,
        "rate_elsewhere": result.rate_elsewhere,
        "p_value": result.p_value,
        "p_corrected": result.p_corrected,
    }


def _describe_slice(row: dict[str, Any], detector_label: str, names_pool: bool) -> str:
    """Return a sentence such as "msp misses 71% of OOD images with camera 3, against 22% elsewhere."."""
    rate_text, elsewhere_text = _format_distinct_percentages(row["rate"], row["rate_elsewhere"])
    outcome = f"misses {rate_text} of OOD" if row["error"] == "miss" else f"flags {rate_text} of ID"
    condition = f"no {row['column']}" if row["value"] == MISSING_LABEL else f"{row['column']} {row['value']}"
    prefix = f"On {row['ood']}, " if names_pool else ""
    return f"{prefix}{detector_label} {outcome} images with {condition}, against {elsewhere_text} elsewhere."


def _format_distinct_percentages(first: float, second: float) -> tuple[str, str]:
    """Format two rates with the fewest decimal places that distinguish them."""
    for decimal_places in range(_MAX_PERCENT_DECIMAL_PLACES + 1):
        first_text = f"{first:.{decimal_places}%}"
        second_text = f"{second:.{decimal_places}%}"
        if first_text != second_text:
            break
    return first_text, second_text
