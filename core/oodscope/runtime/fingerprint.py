"""Content hashes of Python objects, such as a `torch.nn.Module` or a transform that was defined in a notebook."""

import dis
import hashlib
import logging
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

# Objects are followed this many attributes deep from the nearest torch module or function.
_MAX_ATTRIBUTE_DEPTH = 6
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, slice, Enum, PurePath, np.generic)
_IGNORED_TYPES = (logging.Logger, Iterator)  # Their state changes with each use.
_STORE_OPERATIONS = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_MUTATING_METHODS = {"append", "extend", "add", "update", "setdefault"}
# Stands for every list, set and dictionary among the names that a function writes to.
_CONTAINERS = "<containers>"


def compute_fingerprint(value: object) -> str:
    """Return a hash of the arrays, attributes and user-defined code of `value`, without calling it.

    The hash includes the global and enclosed variables that the code reads, but not those that it writes, such as
    counters. Installed libraries enter it by name only.
    """
    hasher = _Hasher()
    hasher.add_value(value)
    return hasher.state.hexdigest()[:32]


class _Hasher:
    def __init__(self) -> None:
        self.state = hashlib.sha256()
        # The visited objects are kept alive, so that no id is reused.
        self._visited: dict[int, tuple[int, Any]] = {}

    def _add_text(self, *parts: object) -> None:
        self.state.update(ascii(parts).encode())

    def add_value(self, value: Any, depth: int = 0, written_names: frozenset[str] = frozenset()) -> None:
        """Hash `value`, omitting the attributes and containers that `written_names` marks as outputs."""
        if isinstance(value, _SCALAR_TYPES):
            self._add_text(value)
        elif isinstance(value, ModuleType | BuiltinFunctionType):
            self._add_text(value.__name__)
        elif isinstance(value, np.ndarray) or _is_torch_instance(value, "Tensor"):
            self._add_text(_hash_array(value))
        elif isinstance(value, tuple | list | set | frozenset | Mapping) and not _is_torch_instance(value, "Module"):
            self._add_container(value, depth, written_names)
        elif not self._add_reference(value):
            self._add_object(value, depth, written_names)

    def _add_reference(self, value: Any) -> bool:
        """Hash the number of `value` and return True if it was visited before, and otherwise mark it as visited."""
        if id(value) in self._visited:
            self._add_text("reference", self._visited[id(value)][0])
            return True
        self._visited[id(value)] = len(self._visited), value
        return False

    def _add_container(self, container: Any, depth: int, written_names: frozenset[str]) -> None:
        is_immutable = isinstance(container, tuple | frozenset)
        if not is_immutable and (_CONTAINERS in written_names or self._add_reference(container)):
            return
        if isinstance(container, Mapping):
            elements = [element for pair in container.items() for element in pair]
        else:
            elements = sorted(container, key=repr) if isinstance(container, set | frozenset) else list(container)
        self._add_text("container", len(elements))
        for element in elements:
            self.add_value(element, depth, written_names)

    def _add_object(self, value: Any, depth: int, written_names: frozenset[str]) -> None:
        if isinstance(value, FunctionType):
            self._add_function(value, _list_written_names(value.__code__) | written_names)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, MethodType):
            self.add_value((value.__func__, value.__self__), depth, written_names)
        elif isinstance(value, partial):
            self.add_value((value.func, value.args, tuple(value.keywords.items())), depth, written_names)
        elif isinstance(value, property):
            self.add_value(value.fget, depth, written_names)
        elif isinstance(value, staticmethod | classmethod):
            self.add_value(value.__func__, depth, written_names)
        elif _is_torch_instance(value, "Module"):
            self._add_module(value)
        else:
            self._add_instance(value, depth, written_names)

    def _add_module(self, module: Any) -> None:
        self.add_value(type(module))
        for name, attribute in sorted(vars(module).items()):
            self._add_text(name)
            # The keys of torch's dictionaries of hooks count all hooks that the process has ever registered.
            is_hook_table = "hook" in name and isinstance(attribute, Mapping)
            self.add_value(tuple(attribute.values()) if is_hook_table else attribute)

    def _add_instance(self, value: Any, depth: int, written_names: frozenset[str]) -> None:
        self.add_value(type(value))
        if isinstance(value, _IGNORED_TYPES) or depth >= _MAX_ATTRIBUTE_DEPTH:
            return
        attributes = dict(getattr(value, "__dict__", {}))
        for name in getattr(type(value), "__slots__", ()):
            attributes[name] = getattr(value, name, None)
        if not attributes and type(value).__repr__ is not object.__repr__ and " at 0x" not in repr(value):
            self._add_text(repr(value))  # an extension type, such as a dtype
        for name in sorted(attributes.keys() - written_names):
            self._add_text(name)
            self.add_value(attributes[name], depth + 1, written_names)

    def _add_class(self, class_: type) -> None:
        for base in class_.__mro__:
            self._add_text(base.__module__, base.__qualname__)
            members = {name: member for name, member in vars(base).items() if _is_class_content(name, member)}
            functions = [member for member in members.values() if isinstance(member, FunctionType)]
            if not any(_is_user_file(function.__code__.co_filename) for function in functions):
                continue
            written_names = frozenset().union(*(_list_written_names(function.__code__) for function in functions))
            for name in sorted(members.keys() - written_names):
                self._add_text(name)
                # A method that modifies no container itself may read one that another method modifies.
                is_method = callable(members[name])
                self.add_value(members[name], 0, written_names - {_CONTAINERS} if is_method else written_names)

    def _add_function(self, function: FunctionType, written_names: frozenset[str]) -> None:
        code = function.__code__
        self._add_text(function.__module__, code.co_qualname)
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                variables[name] = cell.cell_contents
        if _is_user_file(code.co_filename):
            for nested_code in _iter_code_objects(code):
                constants = tuple(constant for constant in nested_code.co_consts if not isinstance(constant, CodeType))
                self.add_value((nested_code.co_code, nested_code.co_names, constants))
            global_names = _list_operands(code, {"LOAD_GLOBAL"}) & function.__globals__.keys()
            variables |= {name: function.__globals__[name] for name in global_names}
        self.add_value((function.__defaults__, tuple((function.__kwdefaults__ or {}).items())), 0, written_names)
        for name in sorted(variables.keys() - written_names):
            self._add_text(name)
            self.add_value(variables[name], 0, written_names | _list_names_written_by_calls(variables[name], code))


def _is_class_content(name: str, member: Any) -> bool:
    """Return whether the class attribute `name` can affect calls. The effect of `__init__` is in the instance."""
    if name == "__init__":
        return False
    return name in ("__call__", "__getattr__") or not name.startswith(("__", "_abc"))


def _is_torch_instance(value: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name and base.__module__.startswith("torch") for base in type(value).__mro__)


def _hash_array(values: Any) -> str:
    description = f"{values.dtype} {tuple(values.shape)}"
    if not isinstance(values, np.ndarray):
        tensor = values.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        values = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    state = hashlib.sha256(description.encode())
    state.update(ascii(values.tolist()).encode() if values.dtype.hasobject else np.ascontiguousarray(values))
    return state.hexdigest()


@cache
def _is_user_file(file_name: str) -> bool:
    path = Path(file_name)
    is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    return not (is_installed or file_name.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib")))


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _list_operands(code: CodeType, operation_names: set[str]) -> set[str]:
    return {
        instruction.argval
        for nested_code in _iter_code_objects(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opname in operation_names
    }


def _list_written_names(code: CodeType) -> frozenset[str]:
    """Return the variables and attributes that `code` assigns to, and `_CONTAINERS` if it modifies a container."""
    names = _list_operands(code, _STORE_OPERATIONS)
    if _list_operands(code, {"STORE_SUBSCR"}) or _list_operands(code, {"LOAD_ATTR"}) & _MUTATING_METHODS:
        names.add(_CONTAINERS)
    return frozenset(names)


def _list_names_written_by_calls(instance: Any, code: CodeType) -> frozenset[str]:
    """Return the names that are written by the user-defined methods of `instance` which `code` can call."""
    methods = [getattr(type(instance), name, None) for name in ("__call__", *_list_operands(code, {"LOAD_ATTR"}))]
    method_codes = [method.__code__ for method in methods if isinstance(method, FunctionType)]
    return frozenset().union(
        *(_list_written_names(method_code) for method_code in method_codes if _is_user_file(method_code.co_filename))
    )
