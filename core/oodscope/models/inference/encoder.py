"""The frozen part of a model, which maps images to layer outputs."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from safetensors.torch import save
from torch import nn

from oodscope.cache.keys import hash_bytes
from oodscope.data import ImageSet
from oodscope.models.backbones.factory import Backbone, select_memory_format
from oodscope.models.backbones.layers import PROBE_BATCH_SIZE, run_with_layer_outputs
from oodscope.models.backbones.preprocessing import to_input_tensor
from oodscope.models.backbones.split import split_backbone_at_block
from oodscope.models.inference.batches import concatenate_layer_outputs, iter_batches, run_inference
from oodscope.models.inference.optimization import optimize_for_inference
from oodscope.models.inference.outputs import BatchReader, LayerOutputs
from oodscope.models.inference.pixels import read_pixels
from oodscope.models.spec import ModelSpec
from oodscope.runtime.device import (
    get_device,
    limit_torch_threads,
    move_to_device,
    seed_torch,
    select_batch_size,
    use_device,
)
from oodscope.runtime.errors import ConfigError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import prefetch, split_into_blocks
from oodscope.runtime.progress import ProgressCallback

# With more threads than this, they would contend for the GIL.
_MAX_CONCURRENT_BATCHES = 8


class Encoder:
    """A backbone split into `frozen_module`, which this class runs, and an optional `trainable_tail`."""

    def __init__(self, spec: ModelSpec, build_backbone: Callable[[], Backbone]) -> None:
        self.spec = spec
        self.build_backbone = build_backbone
        self.memory_format = select_memory_format(spec)
        with seed_torch(0):
            self.backbone = build_backbone()
            self.resize = self.backbone.resize
            frozen_module, self.trainable_tail = _split_backbone(self.backbone, spec)
            if spec.layers:
                self._check_layers_run(frozen_module)
        with use_device():
            self.frozen_module = move_to_device(frozen_module, self.memory_format)
        self.batch_size = select_batch_size(math.isqrt(math.prod(self.resize.shape)))
        self._optimized_modules: dict[str, nn.Module] = {}  # by precision
        self._lock = threading.Lock()

    def make_probe_batch(self) -> torch.Tensor:
        """Return a small batch of valid inputs, on the CPU."""
        return torch.rand(PROBE_BATCH_SIZE, 3, *self.resize.shape)

    @torch.no_grad()
    def _check_layers_run(self, frozen_module: nn.Module) -> None:
        """Raise `ConfigError` if a forward pass does not call every module in `spec.layers`."""
        network = frozen_module if self.trainable_tail is None else nn.Sequential(frozen_module, self.trainable_tail)
        _, layer_outputs = run_with_layer_outputs(network, self.make_probe_batch())
        if missing_names := [name for name in self.spec.layers if name not in layer_outputs]:
            raise ConfigError(f'Layer "{missing_names[0]}" does not run as one module. Name one of its submodules.')

    @use_device()
    def compute_weights_hash(self) -> str:
        """Return a hash of the weights of the backbone and its classifier."""
        modules = nn.ModuleList([self.backbone.network, self.backbone.classifier or nn.Identity()])
        state = {name: tensor.cpu().contiguous().clone() for name, tensor in modules.state_dict().items()}
        return hash_bytes(save(state))

    def build_pixel_reader(self, images: ImageSet) -> BatchReader:
        """Return a function from indices in `images` to resized pixels, shape (n_images, height, width, 3)."""
        in_parallel = get_device().type != "cpu"  # on a CPU, the forward passes occupy every core
        return partial(read_pixels, images, self.resize, in_parallel)

    @use_device()
    def embed(
        self, precision: str, read: BatchReader, indices: Array, advance: ProgressCallback, as_patches: bool = False
    ) -> LayerOutputs:
        """Return the frozen part's layer outputs for the pixels that `read` returns at `indices`."""
        batches = iter_batches(read, indices, self.batch_size, advance)
        if self.spec.has_external_backbone:
            # Such a network may keep state between its layers, so it is neither copied nor run concurrently.
            with self._lock:
                return run_inference(self.frozen_module, precision, batches, as_patches)
        if as_patches and precision == "int8":
            precision = "float32"  # quantization error averages out over an image, but not within one patch
        module = self._get_optimized_module(precision)
        if get_device().type != "cpu" or len(indices) <= self.batch_size:
            return run_inference(module, precision, batches, as_patches)

        # One batch per core avoids the synchronization between cores within a batch.
        core_count = torch.get_num_threads()
        thread_count = min(core_count, _MAX_CONCURRENT_BATCHES)
        blocks = split_into_blocks(len(indices), self.batch_size)

        def run_block(block: slice) -> LayerOutputs:
            with limit_torch_threads(core_count // thread_count):
                batch = to_input_tensor(read(indices[block]))
                return run_inference(module, precision, [batch], as_patches)

        batch_outputs = []
        with ThreadPoolExecutor(thread_count) as executor:
            results = prefetch(executor, run_block, blocks, 2 * thread_count)
            for block, layer_outputs in zip(blocks, results, strict=True):
                batch_outputs.append(layer_outputs)
                advance(block.stop - block.start)
        return concatenate_layer_outputs(batch_outputs)

    def _get_optimized_module(self, precision: str) -> nn.Module:
        with self._lock:
            if precision not in self._optimized_modules:
                module = optimize_for_inference(self.frozen_module, precision, self.resize.size)
                self._optimized_modules[precision] = module
            return self._optimized_modules[precision]


def _split_backbone(backbone: Backbone, spec: ModelSpec) -> tuple[nn.Module, nn.Module | None]:
    """Return the frozen part of `backbone`, and the remainder that is trained, if any."""
    if spec.strategy.trains_on_pixels:
        return nn.Identity(), backbone.network
    if spec.blocks:
        return split_backbone_at_block(backbone, spec.blocks, spec.backbone)
    return backbone.network, None
