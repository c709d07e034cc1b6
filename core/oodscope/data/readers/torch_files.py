"""Loading of `torch.save` files with `weights_only=True`. No class that a file names is imported or run."""

import pickle
import threading
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from oodscope.data.decoding.errors import LFS_POINTER_PREFIX, LFS_POINTER_REASON
from oodscope.runtime.errors import DataError
from oodscope.runtime.lazy_array import Array

# torch's allowlist of classes is process-wide.
_safe_globals_lock = threading.Lock()


class UnpickledStub:
    """An inert substitute for a pickled object, which only records its constructor `arguments` and its `state`."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        """Record `arguments`. Unpickling can call `__new__` without `__init__`."""
        stub = super().__new__(cls)
        stub.arguments = arguments
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _make_stub_class(class_name: str) -> type:
    """Return the class that is unpickled instead of `class_name`.

    torch can fill only built-in dicts and lists, so those replace their subclasses, such as Lightning's settings.
    """
    if not class_name.startswith("torch."):
        if class_name.lower().endswith(("dict", "node")):
            return type(class_name, (), {"__new__": lambda *_: OrderedDict()})
        if class_name.lower().endswith(("list", "deque")):
            return type(class_name, (), {"__new__": lambda *_: []})
    return type(class_name, (UnpickledStub,), {})


def read_torch_file(path: Path) -> Any:
    """Load `path` on the CPU, with an `UnpickledStub` for each object other than a tensor, scalar or container."""
    with _safe_globals_lock, warnings.catch_warnings(action="ignore"):
        try:
            class_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(_make_stub_class(name), name) for name in class_names]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises many exception types on an invalid file.
            raise DataError(f"{path} {_describe_load_error(path, error)}.") from error


def _describe_load_error(path: Path, error: Exception) -> str:
    """Return the cause and remedy of `error`, as a predicate whose subject is `path`."""
    if isinstance(error, OSError) and error.filename:
        return f"cannot be read: {error.strerror}"
    with path.open("rb") as file:
        signature = file.read(len(LFS_POINTER_PREFIX))
    if not signature:
        return "is empty"
    if signature == LFS_POINTER_PREFIX:
        return f"is {LFS_POINTER_REASON}"
    if signature.startswith(pickle.PROTO):
        return (
            "was written by pickle, or in the format of torch before 1.6, and neither is safe to read. "
            "If you trust it, load it yourself and save it with a recent torch.save"
        )
    if not signature.startswith(b"PK"):
        return "was not written by torch.save"
    remedy = "Save the tensors alone, as with torch.save(model.state_dict(), ...)"
    if "torchscript" in str(error).lower():
        return f"is a TorchScript program, which is never run. {remedy}"
    if "Unsupported operand" in str(error):
        return f"was saved with a pickle_protocol above 2, which is not safe to read. {remedy}"
    if isinstance(error, pickle.UnpicklingError):
        return f"holds more than tensors, in a form that cannot be read without running code. {remedy}"
    return "is truncated or corrupt. Copy or save it again"


def read_torch_arrays(path: Path) -> dict[str, Array]:
    """Return the arrays in `path` by name. A single tensor is "features", and a pair is "features" and "labels"."""
    contents = read_torch_file(path)
    if _is_features_and_labels(contents):
        contents = {"features": contents[0], "labels": contents[1]}
    elif not isinstance(contents, Mapping):
        contents = {"features": contents}
    arrays = {str(name): _to_array(value) for name, value in contents.items()}
    for name in ("features", "logits", "labels", "paths"):
        if name in arrays and arrays[name] is None:
            raise DataError(f'{path}: "{name}" must be one tensor, array, or list of numbers or text.')
    return {name: array for name, array in arrays.items() if array is not None}


def _is_features_and_labels(contents: Any) -> bool:
    if not isinstance(contents, tuple | list) or len(contents) != 2:
        return False
    features = _to_array(contents[0])
    return features is not None and features.ndim > 1


def _to_array(value: Any) -> Array | None:
    """Convert an unpickled `value` to an array of numbers or strings, or return None if it is not one."""
    try:
        array = np.asarray(_restore_value(value))
    except ValueError, TypeError, AttributeError, LookupError:  # ragged, sparse, or not in NumPy's pickle format
        return None
    return None if array.dtype == object else array


def _restore_value(value: Any) -> Any:
    """Convert tensors and the stubs of NumPy objects to NumPy, and the stubs of paths to strings, recursively."""
    if isinstance(value, torch.Tensor):
        tensor = value.float() if value.dtype == torch.bfloat16 else value
        return tensor.numpy(force=True)
    if isinstance(value, list | tuple):
        return [_restore_value(item) for item in value]
    class_name = type(value).__name__
    if class_name.endswith("multiarray.scalar"):
        dtype_stub, data = value.arguments
        return np.frombuffer(data, _restore_dtype(dtype_stub))[0]
    if class_name.endswith("multiarray._reconstruct"):
        _, shape, dtype_stub, is_fortran, data = value.state
        array = np.array(data) if isinstance(data, list) else np.frombuffer(data, _restore_dtype(dtype_stub))
        return array.reshape(shape, order="F" if is_fortran else "C")
    if class_name.startswith("pathlib."):
        return "/".join(value.arguments)
    return value


def _restore_dtype(stub: UnpickledStub) -> np.dtype[Any]:
    return np.dtype(stub.arguments[0]).newbyteorder(stub.state[1])
