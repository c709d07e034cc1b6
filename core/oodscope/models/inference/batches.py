"""Batched forward passes, with inputs prefetched on background threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.models.backbones.layers import run_with_layer_outputs
from oodscope.models.backbones.preprocessing import to_input_tensor
from oodscope.models.inference.outputs import BatchReader, LayerOutputs
from oodscope.models.spec import LAST_LAYER
from oodscope.runtime.device import get_device, start_copy_to_host, use_autocast
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import prefetch, split_into_blocks
from oodscope.runtime.progress import ProgressCallback

_FLOAT16_MAX = 65504
_GPU_PREFETCH_BATCH_COUNT = 4


def iter_batches(read: BatchReader, indices: Array, batch_size: int, advance: ProgressCallback) -> Iterator[Tensor]:
    """Yield the inputs at `indices` in order, in tensors of `batch_size` rows, while reading ahead."""
    thread_count = 1 if get_device().type == "cpu" else _GPU_PREFETCH_BATCH_COUNT
    batch_indices = [indices[block] for block in split_into_blocks(len(indices), batch_size)]
    with ThreadPoolExecutor(thread_count) as executor:
        needs_prefetch = len(batch_indices) > 1
        batches = prefetch(executor, read, batch_indices, thread_count) if needs_prefetch else map(read, batch_indices)
        for batch in batches:
            yield to_input_tensor(batch)
            advance(len(batch))


def run_inference(
    network: nn.Module, precision: str, batches: Iterable[Tensor], as_patches: bool = False
) -> LayerOutputs:
    """Run `network` on `batches` without gradients, and return its output and those of its hooked layers."""

    def start_batch(batch: Tensor) -> Callable[[], LayerOutputs]:
        output, layers = run_with_layer_outputs(network, batch, as_patches)
        # A transformer's features are a view, which would keep all its tokens in memory without this copy.
        output = output.to(torch.float32, copy=True)
        if output.ndim > 2:
            # Activations are large, and float16 has more significant bits than bfloat16.
            output = output.clamp_(-_FLOAT16_MAX, _FLOAT16_MAX).half()
        return start_copy_to_host({LAST_LAYER: output, **layers})

    batch_outputs = []
    pending_copies: deque[Callable[[], LayerOutputs]] = deque()
    with torch.no_grad(), use_autocast(precision):
        for batch in batches:
            pending_copies.append(start_batch(batch))
            # The host waits for a batch only after it has queued the next, so the device always has work.
            if len(pending_copies) > 1:
                batch_outputs.append(pending_copies.popleft()())
    batch_outputs += [wait_for_copy() for wait_for_copy in pending_copies]
    return concatenate_layer_outputs(batch_outputs)


def concatenate_layer_outputs(batch_outputs: list[LayerOutputs]) -> LayerOutputs:
    """Concatenate each layer's rows over `batch_outputs`."""
    return {name: np.concatenate([outputs[name] for outputs in batch_outputs]) for name in batch_outputs[0]}
