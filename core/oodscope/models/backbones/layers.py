"""Forward hooks that collect the outputs of a network's inner modules during the pass that computes its features."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodscope.data.decoding.resize import ImageSize, get_image_shape
from oodscope.data.outputs import INNER_LAYER_DEPTHS
from oodscope.models.backbones.grids import has_channels_last, infer_token_grid
from oodscope.runtime.errors import ConfigError, format_suggestion

PROBE_BATCH_SIZE = 2  # images in a forward pass that only inspects a network
_PREFERRED_MIN_BLOCK_COUNT = 6
_MAX_PATCHES_PER_SIDE = 16  # of a square grid. Any other grid has at most as many patches in total.


@dataclass
class _LayerCollector:
    as_patches: bool
    outputs: dict[str, Tensor] = field(default_factory=dict)


# A context variable, so that each thread collects only from its own forward pass.
_active_collector: ContextVar[_LayerCollector | None] = ContextVar("active_collector", default=None)


def make_probe_images(image_size: ImageSize) -> Tensor:
    """Return fixed random images, shape (PROBE_BATCH_SIZE, 3, height, width), without using the global RNG."""
    return torch.rand(PROBE_BATCH_SIZE, 3, *get_image_shape(image_size), generator=torch.Generator().manual_seed(0))


def find_blocks(model: nn.Module, run_probe: Callable[[], object]) -> list[str]:
    """Return the names of the repeated blocks of `model`, in the order in which `run_probe` calls them.

    A candidate is a member of an `nn.Sequential` or `nn.ModuleList` that runs once and has a spatial output. The
    blocks are the candidates at the outermost nesting level that has at least `_PREFERRED_MIN_BLOCK_COUNT`, or else at
    the level with the most candidates.
    """
    call_counts: Counter[str] = Counter()
    spatial_names: list[str] = []

    def record_call(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        call_counts[name] += 1
        if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == PROBE_BATCH_SIZE:
            spatial_names.append(name)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            parent = model.get_submodule(name.rpartition(".")[0])
            is_sequence_member = name and isinstance(parent, nn.Sequential | nn.ModuleList)
            if is_sequence_member and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(record_call, name)))
        run_probe()
    names_by_level: dict[int, list[str]] = defaultdict(list)
    for name in spatial_names:
        if call_counts[name] == 1:
            names_by_level[name.count(".")].append(name)
    levels = [names_by_level[level] for level in sorted(names_by_level)]
    for names in levels:
        if len(names) >= _PREFERRED_MIN_BLOCK_COUNT:
            return names
    return max(levels, key=len, default=[])


def register_layer_hooks(
    model: nn.Module, image_shape: tuple[int, int], module_names: Iterable[str], block_names: list[str]
) -> None:
    """Hook each of `module_names`, and the blocks among `block_names` that give the default inner layers."""
    for module_name in dict.fromkeys(module_names):
        register_layer_hook(model, image_shape, module_name)
    for layer_name, block_name in select_inner_blocks(block_names).items():
        register_layer_hook(model, image_shape, block_name, layer_name)


def select_inner_blocks(block_names: list[str]) -> dict[str, str]:
    """Return, for each of `INNER_LAYER_DEPTHS`, the name of the block that ends at that fraction of the network."""
    if not block_names:
        return {}
    block_count = len(block_names)
    return {name: block_names[max(round(depth * block_count), 1) - 1] for name, depth in INNER_LAYER_DEPTHS.items()}


def register_layer_hook(
    model: nn.Module, image_shape: tuple[int, int], module_name: str, layer_name: str | None = None
) -> None:
    """Make `run_with_layer_outputs` return the output of `module_name` under `layer_name` (default: `module_name`).

    The hook is kept in deep copies of `model` and of its submodules.
    """
    modules = dict(model.named_modules())
    if not module_name or module_name not in modules:
        suggestion = format_suggestion(module_name, filter(None, modules))
        raise ConfigError(f'The backbone has no layer "{module_name}". {suggestion}')
    module = modules[module_name]
    prefix_token_count = getattr(model, "num_prefix_tokens", 1 if hasattr(model, "class_token") else 0)
    is_channels_last = "Swin" in type(model).__name__ and not isinstance(module, nn.Conv2d)
    # Filled by the first pass, whose images have `image_shape`. A user's module may later get other sizes.
    layout: dict[str, bool] = {}
    name = layer_name or module_name
    hook = partial(_collect_output, name, image_shape, prefix_token_count, is_channels_last, layout)
    module.register_forward_hook(hook)


def _collect_output(
    name: str,
    image_shape: tuple[int, int],
    prefix_token_count: int,
    is_channels_last: bool,
    layout: dict[str, bool],
    _module: nn.Module,
    _inputs: Any,
    output: Any,
) -> None:
    """Store `output` in the active collector, without its class and register tokens."""
    collector = _active_collector.get()
    if collector is None:
        return
    if name in collector.outputs or not isinstance(output, Tensor) or not 2 <= output.ndim <= 4:
        raise ConfigError(f'Layer "{name}" must run once for each image and return one tensor. Name another module.')
    values = output.to(torch.float32, copy=True)  # the next module may modify its input in place
    if values.ndim == 4:
        detected_layout = has_channels_last(values.shape[1:], image_shape, default=is_channels_last)
        if not layout.setdefault("is_channels_last", detected_layout):
            values = values.permute(0, 2, 3, 1)
    elif values.ndim == 3 and values.shape[1] > prefix_token_count:
        values = values[:, prefix_token_count:]
    if values.ndim > 2:
        spatial_axes = tuple(range(1, values.ndim - 1))
        values = _pool_to_patch_grid(values, image_shape) if collector.as_patches else values.mean(dim=spatial_axes)
    collector.outputs[name] = values


def _pool_to_patch_grid(values: Tensor, image_shape: tuple[int, int]) -> Tensor:
    """Average-pool tokens or a grid to shape (n_images, rows, columns, channels), within `_MAX_PATCHES_PER_SIDE`."""
    if values.ndim == 3:
        token_grid = infer_token_grid(values.shape[1], image_shape)
        values = values[:, -math.prod(token_grid) :].unflatten(1, token_grid)
    row_count, column_count = values.shape[1:3]
    factor = math.ceil(math.sqrt(row_count * column_count) / _MAX_PATCHES_PER_SIDE)
    pooled_shape = max(1, row_count // factor), max(1, column_count // factor)
    # Pool on the CPU, because MPS supports only integer pooling factors.
    channels_first = values.cpu().permute(0, 3, 1, 2)
    return functional.adaptive_avg_pool2d(channels_first, pooled_shape).permute(0, 2, 3, 1)


def run_with_layer_outputs(
    network: nn.Module, inputs: Tensor, as_patches: bool = False
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return `network(inputs)` and each hooked module's output: its spatial mean, or a patch grid if `as_patches`."""
    collector = _LayerCollector(as_patches)
    token = _active_collector.set(collector)
    try:
        return network(inputs), collector.outputs
    finally:
        _active_collector.reset(token)
