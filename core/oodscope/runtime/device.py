"""Selection of the torch device and precision, and locking of torch's process-wide state."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from oodscope.runtime.errors import ResourceError
from oodscope.runtime.hardware import get_requested_device_name
from oodscope.runtime.lazy_array import Array

# torch's RNG and CUDA settings are process-wide, and concurrent threads on MPS can abort the process.
_torch_lock = threading.Condition(threading.RLock())
_waiting_threads: list[None] = []  # one item per thread that is waiting for `_torch_lock`
_training_lock = threading.Lock()


@cache
def get_device() -> torch.device:
    """Return the device that OODSCOPE_DEVICE names, or else the first available of CUDA, MPS and CPU."""
    requested = get_requested_device_name()
    if requested == "cpu":  # do not query the GPU driver, which may be faulty
        return torch.device("cpu")
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available_names = [name for name, is_available in availability.items() if is_available]
    if requested and requested not in available_names:
        raise ResourceError(f'OODSCOPE_DEVICE is "{requested}", but this machine offers: {", ".join(available_names)}.')
    return torch.device(requested or available_names[0])


@contextmanager
def use_device() -> Iterator[None]:
    """Wrap tensor operations: serialize accelerator access, disable TF32, and report out-of-memory errors."""
    with ExitStack() as stack:
        if get_device().type != "cpu":
            stack.enter_context(_acquire_torch_lock())
        if get_device().type == "cuda":
            cudnn: Any = torch.backends.cudnn
            for settings in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                _override_setting(stack, settings, "fp32_precision", "ieee")
        try:
            yield
        except RuntimeError as error:  # only CUDA has an exception class for running out of memory
            if not any(phrase in str(error) for phrase in ("out of memory", "can't allocate memory")):
                raise
            cpu_hint = "" if get_device().type == "cpu" else ", or set OODSCOPE_DEVICE=cpu"
            raise ResourceError(
                f"The {get_device().type.upper()} device ran out of memory, and finished work is kept. Lower "
                f"`image_size` or `batch_size`, or close other programs that use it{cpu_hint}."
            ) from error


@contextmanager
def _acquire_torch_lock() -> Iterator[None]:
    _waiting_threads.append(None)
    with _torch_lock:
        _waiting_threads.pop()
        yield


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Seed torch's RNGs with `seed` while holding the torch lock, and restore their state afterwards."""
    cuda_indices = range(torch.cuda.device_count() if get_device().type == "cuda" else 0)
    with _acquire_torch_lock(), torch.random.fork_rng(cuda_indices):
        torch.manual_seed(seed)
        yield


@contextmanager
def use_training_context(seed: int) -> Iterator[None]:
    """Run the enclosed training loop seeded with `seed`, with deterministic kernels, and one loop at a time.

    The loop holds the torch lock, so it must call `yield_torch_lock` between steps to let other threads use the device.
    """
    with _training_lock, seed_torch(seed), use_deterministic_algorithms():
        yield


def yield_torch_lock() -> None:
    """Release the torch lock briefly if another thread is waiting for it.

    The caller's RNG state is preserved, because `seed_torch` restores it before the other thread releases the lock.
    """
    if _waiting_threads:
        _torch_lock.wait(0.01)


@contextmanager
def use_deterministic_algorithms() -> Iterator[None]:
    """Use deterministic CUDA kernels, because the default gradient kernels sum their terms in an arbitrary order."""
    with use_device(), ExitStack() as stack:
        if get_device().type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            _override_setting(stack, torch.backends.cudnn, "benchmark", False)
            _override_setting(stack, torch.backends.cudnn, "deterministic", True)
            # By default, deterministic mode fills every new tensor with NaN before a kernel overwrites it.
            _override_setting(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if not torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(True, warn_only=True)
                stack.callback(torch.use_deterministic_algorithms, False)
        yield


def _override_setting(stack: ExitStack, settings: Any, name: str, value: Any) -> None:
    stack.callback(setattr, settings, name, getattr(settings, name))
    setattr(settings, name, value)


def select_precision() -> str:
    """Return "bfloat16" if the hardware supports it natively, or else "float32", which is faster than emulation."""
    if get_device().type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = get_device().type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_native else "float32"


def use_autocast(precision: str) -> AbstractContextManager[Any]:
    """Return a context that enables autocast if `precision` is "bfloat16"."""
    return torch.autocast(get_device().type, torch.bfloat16, enabled=precision == "bfloat16")


def limit_torch_threads(count: int) -> AbstractContextManager[Any]:
    """Return a context that limits torch to `count` OpenMP threads, in the calling thread only."""
    # torch initializes a thread's OpenMP setting on its first call there, which would overwrite the limit.
    torch.get_num_threads()
    return _get_openmp_controller().limit(limits=count)


@cache
def _get_openmp_controller() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def get_memory_format() -> torch.memory_format:
    """Return the memory format for image tensors: channels-last, except on MPS."""
    return torch.contiguous_format if get_device().type == "mps" else torch.channels_last


def move_to_device[Module: nn.Module](module: Module, memory_format: torch.memory_format | None = None) -> Module:
    """Move `module` to the device in place, in `memory_format` (default: the device's), and return it."""
    layer: Any
    for layer in module.modules():
        # On a CPU, timm's plain attention is faster than torch's fused kernel.
        if get_device().type == "cpu" and getattr(layer, "fused_attn", False):
            layer.fused_attn = False
    return module.to(get_device(), memory_format=memory_format or get_memory_format())  # type: ignore[call-overload]


def copy_to_device(tensor: Tensor) -> Tensor:
    """Return `tensor` on the device. On CUDA, the copy overlaps the queued kernels, and the host does not wait."""
    if get_device().type != "cuda":
        return tensor.to(get_device())
    with torch.cuda.stream(_get_copy_stream()):
        device_tensor = tensor.pin_memory().to(get_device(), non_blocking=True)
    compute_stream = torch.cuda.current_stream()
    compute_stream.wait_stream(_get_copy_stream())
    device_tensor.record_stream(compute_stream)  # keeps the allocator from reusing its memory too early
    return device_tensor


@cache
def _get_copy_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def start_copy_to_host(tensors: dict[str, Tensor]) -> Callable[[], dict[str, Array]]:
    """Start copying `tensors` from the device, and return a function that waits for the copies and returns them."""
    if get_device().type != "cuda":
        return lambda: {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    pinned_tensors = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
    copy_event = torch.cuda.current_stream().record_event()

    def wait_for_copy() -> dict[str, Array]:
        copy_event.synchronize()
        # Pinned memory is scarce, so the results do not stay in it.
        return {name: tensor.numpy().copy() for name, tensor in pinned_tensors.items()}

    return wait_for_copy


def select_batch_size(image_size: int) -> int:
    """Return the inference batch size for `image_size`. On a CPU it is small, so that activations stay in cache."""
    batch_size_at_224 = 4 if get_device().type == "cpu" else 128
    return max(2, min(512, batch_size_at_224 * 224**2 // image_size**2))
