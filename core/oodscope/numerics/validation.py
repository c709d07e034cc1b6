"""Validation of the numeric arguments of the public API."""

from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array


def validate_scores(values: ArrayLike, name: str) -> Array:
    """Return `values` as a float64 array of any shape. NaN is rejected; infinity has a rank and is allowed."""
    try:
        scores = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"{name} must be numeric: {error}") from error
    nan_indices = np.flatnonzero(np.isnan(scores))
    if len(nan_indices):
        raise InvalidInputError(
            f"{name} contains NaN in {len(nan_indices):,} of {scores.size:,} values, first at index {nan_indices[0]}. "
            "NaN cannot be ranked: remove or recompute those values."
        )
    return scores


def validate_score_vector(values: ArrayLike, name: str) -> Array:
    """Return `values` as a non-empty one-dimensional float64 array without NaN."""
    scores = validate_scores(values, name)
    if scores.ndim != 1 or not len(scores):
        raise InvalidInputError(f"{name} must be one-dimensional and not empty; got shape {scores.shape}.")
    return scores


def check_fraction(value: float, name: str, *, inclusive: bool = True) -> None:
    """Require `value` in [0, 1], or in (0, 1) if `inclusive` is false."""
    is_in_range = isinstance(value, Real) and 0 <= value <= 1
    if not is_in_range or (not inclusive and value in (0, 1)):
        interval = "[0, 1]" if inclusive else "(0, 1)"
        raise InvalidInputError(f"{name} must be a fraction in {interval}, such as 0.95 for 95%; got {value!r}.")


def check_integer(value: int, name: str, minimum: int, maximum: int | None = None) -> None:
    """Require an integer `value` from `minimum` to `maximum`, both inclusive."""
    if not isinstance(value, Integral) or value < minimum or (maximum is not None and value > maximum):
        bounds = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
        raise InvalidInputError(f"{name} must be an integer {bounds}; got {value!r}.")
