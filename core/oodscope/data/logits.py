"""Detection of softmax and log-softmax values that were supplied as logits."""

import numpy as np

from oodscope.runtime.lazy_array import Array, build_lazy_array
from oodscope.runtime.parallel import split_into_blocks

# How far a row of probabilities may sum from 1. The default covers bfloat16 rounding.
SUM_TOLERANCE = 0.02
# A few rows of raw logits can sum to about 1 by chance, so small arrays are allowed only float16 rounding.
SMALL_ARRAY_SUM_TOLERANCE = 1e-3
SMALL_ARRAY_MAX_ROWS = 4
_BLOCK_ROWS = 1024


def to_log_probabilities(values: Array) -> Array | None:
    """Return log-probabilities if `values` (N × C) is a softmax or log-softmax output, and None for raw logits."""
    if values.shape[1] < 2:
        return None
    tolerance = SUM_TOLERANCE if len(values) > SMALL_ARRAY_MAX_ROWS else SMALL_ARRAY_SUM_TOLERANCE
    row_blocks = split_into_blocks(len(values), _BLOCK_ROWS)
    if all(_is_log_softmax(values[rows], tolerance) for rows in row_blocks):
        return values
    if all(_is_softmax(values[rows], tolerance) for rows in row_blocks):
        return build_lazy_array(len(values), lambda rows: _compute_finite_log(values[rows]))
    return None


def _is_softmax(values: Array, tolerance: float) -> bool:
    row_sums = values.sum(axis=1, dtype=np.float64)
    return bool(values.min() >= 0 and np.abs(row_sums - 1).max() <= tolerance)


def _is_log_softmax(values: Array, tolerance: float) -> bool:
    return bool(values.max() <= tolerance) and _is_softmax(np.exp(values), tolerance)


def _compute_finite_log(probabilities: Array) -> Array:
    """Take the logarithm, mapping a probability that underflowed to 0 to a finite value."""
    return np.log(np.maximum(probabilities, np.finfo(np.float64).tiny, dtype=np.float64))
