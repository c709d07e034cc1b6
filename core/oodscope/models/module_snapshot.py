"""A private copy of a user's `torch.nn.Module`. This module imports torch only when it is given one."""

import copy
import sys
from typing import Any

from oodscope.runtime.errors import UserCodeError
from oodscope.runtime.fingerprint import compute_fingerprint


def is_module(value: object) -> bool:
    """Return whether `value` is a `torch.nn.Module`."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


class ModuleSnapshot:
    """A copy of `module` on the CPU, in float32 and in evaluation mode. The copy is never run or modified.

    Attributes:
        class_name: The name of the module's class.
        fingerprint: The hash of its weights, attributes, hooks and code.
    """

    def __init__(self, module: Any) -> None:
        module = _unwrap_module(module)
        self.class_name = type(module).__name__
        try:
            self._module = _copy_to_cpu(module)
        except Exception as error:
            raise UserCodeError(
                f"The {self.class_name} cannot be copied, and oodscope runs a copy so that the original is unchanged: "
                f"{type(error).__name__}: {error}"
            ) from error
        self._module.float().eval().requires_grad_(False)
        self.fingerprint = compute_fingerprint(self._module)

    @property
    def input_channel_count(self) -> int | None:
        """The number of input channels of the first convolution, or None if there is none."""
        counts = (getattr(layer, "in_channels", None) for layer in self._module.modules())
        return next(filter(None, counts), None)

    def copy_module(self) -> Any:
        """Return a new copy, which the caller may modify."""
        return _copy_to_cpu(self._module)


def _unwrap_module(module: Any) -> Any:
    """Return the module inside the wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    from torch.nn.parallel import DataParallel, DistributedDataParallel

    if isinstance(module, DataParallel | DistributedDataParallel):
        return _unwrap_module(module.module)
    return _unwrap_module(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _copy_to_cpu(module: Any) -> Any:
    """Return a deep copy of `module`, without allocating memory on its device."""
    import torch

    # `deepcopy` would copy a tensor on its device, and refuses one that is part of an autograd graph.
    memo: dict[int, Any] = {}
    for layer in module.modules():
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False), *vars(layer).values()):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and id(tensor) not in memo:
                values = tensor.detach().to("cpu", copy=True)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                memo[id(tensor)] = torch.nn.Parameter(values, requires_grad=False) if is_parameter else values
    return copy.deepcopy(module, memo).cpu()
