"""Functions of blocks of rows that run on every core with NumPy, or on a CUDA device with torch if the work is large.

A kernel is called as `kernel(xp, rows, *constants)`, where `xp` is the module of its arguments. It may use only
operations that NumPy and torch share, and must not modify its arguments.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oodscope.runtime.hardware import may_use_cuda
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import map_in_parallel, split_into_blocks

Kernel = Callable[..., Any]

MIN_TORCH_MULTIPLICATIONS = 5e10  # below this, a study saves less time than importing torch takes
_DEVICE_BLOCK_ROWS = 8192


def iter_kernel_results(
    kernel: Kernel,
    get_rows: Callable[[slice], Array],
    row_count: int,
    constants: Sequence[Array],
    multiplications_per_row: int,
    cpu_block_rows: int = 1024,
) -> Iterator[Array]:
    """Yield the result of `kernel` for consecutive blocks of `row_count` rows, which `get_rows` returns."""
    if _should_use_cuda(row_count * multiplications_per_row):
        run_kernel = _bind_to_device(kernel, constants)
        blocks = split_into_blocks(row_count, _DEVICE_BLOCK_ROWS)
        return map_in_parallel(lambda block: run_kernel(get_rows(block)), blocks)
    blocks = split_into_blocks(row_count, cpu_block_rows)
    return map_in_parallel(lambda block: kernel(np, get_rows(block), *constants), blocks)


def map_kernel(kernel: Kernel, rows: Array, constants: Sequence[Array], multiplications_per_row: int) -> Array:
    """Return the results of `kernel` for all `rows`, concatenated along axis 0."""
    results = iter_kernel_results(kernel, rows.__getitem__, len(rows), constants, multiplications_per_row)
    return np.concatenate(list(results))


def _should_use_cuda(multiplication_count: int) -> bool:
    # MPS is left out because it has no float64.
    if multiplication_count < MIN_TORCH_MULTIPLICATIONS or not may_use_cuda():
        return False
    from oodscope.runtime.device import get_device

    return get_device().type == "cuda"


def _bind_to_device(kernel: Kernel, constants: Sequence[Array]) -> Callable[[Array], Array]:
    """Copy `constants` to the device, and return a function that runs `kernel` there on an array of rows."""
    import torch

    from oodscope.runtime.device import get_device, use_device

    def to_tensor(values: Array) -> torch.Tensor:
        return torch.tensor(values, device=get_device())

    with use_device():
        constant_tensors = [to_tensor(np.ascontiguousarray(values)) for values in constants]

    def run_kernel(rows: Array) -> Array:
        with use_device():
            return kernel(torch, to_tensor(rows), *constant_tensors).cpu().numpy()

    return run_kernel
