"""Faster equivalents of the float32 scan: on a GPU, or on a CPU with bfloat16 candidate selection."""

from collections.abc import Callable

import numpy as np
import torch

from oodscope.numerics.neighbors.scan import (
    ScanFunction,
    build_float32_scan,
    compute_group_maxima,
    compute_selected_products,
    create_scratch_buffer,
    find_self_cells,
)
from oodscope.runtime.device import get_device, limit_torch_threads, select_precision, use_device
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_in_parallel, split_into_blocks

_COLUMN_GROUP_SIZE = 16
_MAX_CENTERING_SAMPLE_SIZE = 1024
_FLOAT32_EPSILON = 2.0**-23
_BFLOAT16_RELATIVE_ERROR = 2**-8


def select_scan_builder() -> Callable[[Array, int], ScanFunction]:
    """Return the scan builder for the current device and precision."""
    if get_device().type != "cpu":
        return build_device_scan
    return build_bfloat16_scan if select_precision() == "bfloat16" else build_float32_scan


def build_device_scan(references: Array, k: int) -> ScanFunction:
    """Return a `ScanFunction` that finds the `k` largest products with `references` on the current torch device."""
    with use_device():
        reference_tensor = torch.tensor(references, device=get_device())

    def scan(queries: Array, excluded_columns: Array, min_products: Array) -> tuple[Array, Array]:
        reference_count = len(reference_tensor)
        with use_device():
            products = torch.tensor(queries, device=get_device()) @ reference_tensor.T
            products[find_self_cells(excluded_columns, reference_count)] = -torch.inf
            top_products, columns = products.topk(min(k, reference_count), sorted=False)
            return columns.cpu().numpy(), top_products.cpu().numpy()

    return scan


def build_bfloat16_scan(references: Array, k: int) -> ScanFunction:
    """Return a `ScanFunction` that selects candidates in bfloat16 and computes their products in float32.

    Every reference that rounding could have excluded from the top `k` is a candidate. With q̃ and r̃ for the rounded
    rows, |q·r − q̃·r̃| ≤ ‖q − q̃‖ ‖r‖ + ‖q̃‖ ‖r − r̃‖. The references are centred first, which preserves each query's
    ranking and reduces both terms. A query with too many candidates, as among near duplicates, is scanned in float32.
    """
    scan_float32 = build_float32_scan(references, k)
    reference_count, feature_count = references.shape
    if reference_count < 4 * k * _COLUMN_GROUP_SIZE:
        return scan_float32

    center = references[:: 1 + reference_count // _MAX_CENTERING_SAMPLE_SIZE].mean(axis=0)
    blocks = split_into_blocks(reference_count, 1024)
    rounded_blocks = list(map_in_parallel(lambda block: _round_to_bfloat16(references[block] - center), blocks))
    reference_bits, reference_norms, reference_errors = map(np.concatenate, zip(*rounded_blocks, strict=True))
    reference_tensor = _view_as_bfloat16_tensor(reference_bits)
    max_reference_norm = reference_norms.max()
    max_reference_error = reference_errors.max()
    # This bounds float32's own rounding: in the sums, in the centring, and in the values of `min_products`.
    float32_error = (feature_count + 4) * _FLOAT32_EPSILON * (max_reference_norm + np.linalg.norm(center))
    get_buffer = create_scratch_buffer(np.int16, reference_count)

    def scan(queries: Array, excluded_columns: Array, min_products: Array) -> tuple[Array, Array]:
        query_bits, query_norms, query_errors = _round_to_bfloat16(queries)
        max_rounded_norms = query_norms + query_errors
        error_bounds = query_errors * max_reference_norm + max_rounded_norms * (max_reference_error + float32_error)

        # Positive bfloat16 values have the same order as their bits read as int16, which NumPy processes quickly.
        product_bits = get_buffer(len(queries))
        query_tensor = _view_as_bfloat16_tensor(query_bits)
        with limit_torch_threads(1):
            torch.mm(query_tensor, reference_tensor.T, out=_view_as_bfloat16_tensor(product_bits))
        product_bits[find_self_cells(excluded_columns, reference_count)] = -1

        # The k-th largest group maximum is a lower bound on the k-th largest product, which is itself rounded.
        group_maxima = compute_group_maxima(product_bits, _COLUMN_GROUP_SIZE)
        kth_bits = np.partition(group_maxima, -k, axis=1)[:, -k]
        kth_products = _convert_bits_to_float32(kth_bits) * (1 - _BFLOAT16_RELATIVE_ERROR)
        kth_lower_bounds = np.where(kth_bits > 0, kth_products, -np.inf) - error_bounds
        centered_min_products = min_products - queries @ center
        thresholds = (np.maximum(kth_lower_bounds, centered_min_products) - error_bounds).astype(np.float32)
        threshold_bits = (thresholds.view(np.int32) >> 16).astype(np.int16)[:, None]

        has_many_candidates = (group_maxima >= threshold_bits).sum(axis=1) > group_maxima.shape[1] // 2
        fallback_rows = np.flatnonzero((thresholds <= 0) | has_many_candidates)
        threshold_bits[fallback_rows] = np.iinfo(np.int16).max
        columns = _find_true_columns(product_bits >= threshold_bits, k)
        products = compute_selected_products(queries, references, columns)
        if len(fallback_rows):
            columns[fallback_rows, :k], products[fallback_rows, :k] = scan_float32(
                queries[fallback_rows], excluded_columns[fallback_rows], min_products[fallback_rows]
            )
        return columns, products

    return scan


def _round_to_bfloat16(vectors: Array) -> tuple[Array, Array, Array]:
    """Return the bfloat16 bits of float32 `vectors` as int16, each row's norm, and the norm of its rounding error."""
    bits = ((vectors.view(np.int32) + 0x8000) >> 16).astype(np.int16)
    errors = vectors - _convert_bits_to_float32(bits)
    norms = np.sqrt(np.vecdot(vectors, vectors))
    error_norms = np.sqrt(np.vecdot(errors, errors))
    return bits, norms, error_norms


def _convert_bits_to_float32(bfloat16_bits: Array) -> Array:
    return np.left_shift(bfloat16_bits, 16, dtype=np.int32).view(np.float32)


def _view_as_bfloat16_tensor(bfloat16_bits: Array) -> torch.Tensor:
    return torch.from_numpy(bfloat16_bits).view(torch.bfloat16)


def _find_true_columns(mask: Array, min_column_count: int) -> Array:
    """Return the columns at which each row of `mask` is true, padded with −1 to at least `min_column_count`."""
    rows, true_columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    true_counts = np.bincount(rows, minlength=len(mask))
    column_count = true_counts.max(initial=min_column_count)
    columns = np.full((len(mask), column_count), -1)
    columns[np.arange(column_count) < true_counts[:, None]] = true_columns
    return columns
