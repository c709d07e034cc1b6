"""Loading of a user's detector or backbone factory, named as `package.module:name`.

The module, and every user module that it imports, are read once into a snapshot and executed from that snapshot. The
snapshot's digest therefore describes the code that runs. Plain `importlib` cannot guarantee that: an import inside a
function would read a file that was edited after hashing, or get another study's module of the same name.
"""

import hashlib
import importlib
import inspect
import re
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from oodscope.runtime.errors import UserCodeError
from oodscope.runtime.memoize import locked_cached_property
from oodscope.runtime.syntax import iter_imported_names, normalize_syntax_tree, parse_source

# These are never treated as user code and imported a second time, even if they are installed from a checkout.
_LIBRARY_PACKAGES = ("oodscope", "oodscope_dashboard", "numpy", "timm", "torch", "torchvision", "transformers")


class _SourceFile(NamedTuple):
    path: Path
    content: bytes


@dataclass(eq=False)
class _CodeSnapshot:
    """The source of the module `module_name` and of the user modules that it imports, by module name."""

    module_name: str
    study_directory: Path
    sources: dict[str, _SourceFile] = field(default_factory=dict)
    loaded_modules: dict[str, ModuleType] = field(default_factory=dict)
    _installed_names_by_root: dict[Path, set[str]] = field(default_factory=dict)

    def is_library(self, spec: ModuleSpec) -> bool:
        """Return whether `spec` is installed, also by `pip install --target` in a directory on `sys.path`.

        The package of `module_name` and the files in `study_directory` are user code, even if pip put them there.
        """
        if _is_installed(spec):
            return True
        top_name, *submodule_names = spec.name.split(".")
        path = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
        if top_name == self.module_name.partition(".")[0] or len(path.parents) <= len(submodule_names):
            return False
        root = path.parents[len(submodule_names)]
        if root not in self._installed_names_by_root:
            self._installed_names_by_root[root] = _list_installed_names(root)
        return root != self.study_directory and top_name in self._installed_names_by_root[root]

    def find_top_level_spec(self, name: str) -> ModuleSpec | None:
        """Find the top-level module `name`: among installed packages, in `study_directory`, then on `sys.path`."""
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _FINDER)
        default_spec = next(filter(None, specs), None)
        local_spec = PathFinder.find_spec(name, [str(self.study_directory)])
        if default_spec is None:
            return local_spec
        if local_spec and local_spec.origin and not _is_installed(default_spec):
            return local_spec
        return default_spec

    def add_module(self, name: str) -> None:
        """Add the module `name`, its parent packages and their imports, if they are user code."""
        top_name, *submodule_names = name.split(".")
        if not top_name.isidentifier() or top_name in (*_LIBRARY_PACKAGES, "__main__"):
            return
        spec = self.find_top_level_spec(top_name)
        if not spec or self.is_library(spec):
            return
        if spec.origin:
            self.add_file(top_name, Path(spec.origin))
        for directory in spec.submodule_search_locations or ():
            path = Path(directory)
            qualified_name = top_name
            for submodule_name in submodule_names:
                path /= submodule_name
                qualified_name += f".{submodule_name}"
                self.add_file(qualified_name, path / "__init__.py")
                self.add_file(qualified_name, path.with_name(f"{path.name}.py"))

    def add_file(self, name: str, path: Path) -> None:
        """Add `path` as the source of the module `name`, with its imports, if it is a Python file and `name` is new."""
        if name not in self.sources and path.suffix == ".py" and path.is_file():
            self.sources[name] = _SourceFile(path, path.read_bytes())
            self.add_imports(name)

    def add_imports(self, name: str) -> None:
        """Add the user modules that the module `name` imports."""
        source = self.sources[name]
        package = name if source.path.stem == "__init__" else name.rpartition(".")[0]
        for imported_name in iter_imported_names(source.content, package):
            self.add_module(imported_name)

    def is_current(self) -> bool:
        """Return whether every file on disk still has the content in this snapshot."""
        return all(path.is_file() and path.read_bytes() == content for path, content in self.sources.values())

    @locked_cached_property
    def digest(self) -> str:
        """A hash of the code. It is part of the names of weights files, so its computation must not change."""
        entries = []
        for name, source in sorted(self.sources.items()):
            entries.append((name, normalize_syntax_tree(parse_source(source.content))))
        if self.module_name not in self.sources:  # the module is in an installed package
            package = sys.modules[self.module_name.partition(".")[0]]
            paths: list[Path] = []
            for directory in getattr(package, "__path__", ()):
                paths += sorted(Path(directory).rglob("*.py"))
            entries += [(path.name, path.read_bytes()) for path in paths or [Path(inspect.getfile(package))]]
        return hashlib.sha256(ascii(entries).encode()).hexdigest()[:32]


class _SnapshotLoader(SourceLoader):
    """Executes the module `name` from the source in `snapshot`."""

    def __init__(self, snapshot: _CodeSnapshot, name: str) -> None:
        self._snapshot = snapshot
        self._name = name

    def get_filename(self, _: str | None = None) -> str:
        return str(self._snapshot.sources[self._name].path)

    def get_data(self, path: str) -> bytes:
        return self._snapshot.sources[self._name].content if path == self.get_filename() else Path(path).read_bytes()

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._snapshot.loaded_modules[self._name] = module


class _SnapshotFinder(MetaPathFinder):
    """Serves imports of user modules from the active snapshot."""

    def find_spec(self, name: str, path: Sequence[str] | None, _: ModuleType | None = None) -> ModuleSpec | None:
        snapshot = _active_snapshot.get()
        if snapshot is None or name.partition(".")[0] in _LIBRARY_PACKAGES:
            return None
        spec = snapshot.find_top_level_spec(name) if path is None else PathFinder.find_spec(name, path)
        if not spec or snapshot.is_library(spec) or not (spec.origin or "").endswith(".py"):
            return None
        snapshot.add_file(name, Path(str(spec.origin)))
        spec.loader = _SnapshotLoader(snapshot, name)
        return spec


_FINDER = _SnapshotFinder()
_active_snapshot: ContextVar[_CodeSnapshot | None] = ContextVar("active_snapshot", default=None)
_latest_snapshots: dict[tuple[str, Path], _CodeSnapshot] = {}  # by module name and study directory
_snapshots_by_plugin: dict[Any, _CodeSnapshot] = {}


def load_plugin(reference: str, study_directory: Path) -> Any:
    """Return the class or function that `reference` names, importing its module again if any of its files changed."""
    module_name, _, attribute_name = reference.partition(":")
    if str(study_directory) not in sys.path:
        sys.path.append(str(study_directory))
    importlib.invalidate_caches()
    try:
        snapshot = _latest_snapshots.get((module_name, study_directory))
        if snapshot is None or not snapshot.is_current():
            snapshot = _import_new_snapshot(module_name, study_directory)
        with _activate_snapshot(snapshot):
            plugin = getattr(importlib.import_module(module_name), attribute_name)
        _latest_snapshots[module_name, study_directory] = snapshot
        _snapshots_by_plugin[plugin] = snapshot
    except Exception as error:
        raise UserCodeError(
            f'Cannot load "{reference}": {type(error).__name__}: {error}. '
            "Put the module beside the study file or install it."
        ) from error
    return plugin


def activate_plugin(plugin: Any) -> AbstractContextManager[None]:
    """Return a context in which imports resolve to the snapshot from which `plugin` was loaded."""
    return _activate_snapshot(_snapshots_by_plugin.get(plugin))


@cache
def compute_code_digest(plugin: Any) -> str:
    """Return a hash of the code of `plugin` that ignores comments, docstrings and formatting.

    If `load_plugin` did not load it, as in a notebook, the hash is random, so no other process's cache is reused.
    """
    snapshot = _snapshots_by_plugin.get(plugin)
    return snapshot.digest if snapshot else uuid.uuid4().hex


def get_source_files(plugin: Any) -> dict[str, bytes] | None:
    """Return the source files of `plugin` by path from an import root, or None if `load_plugin` did not load it."""
    snapshot = _snapshots_by_plugin.get(plugin)
    if snapshot is None:
        return None
    files = {}
    for name, source in snapshot.sources.items():
        suffix = "/__init__.py" if source.path.stem == "__init__" else ".py"
        files[name.replace(".", "/") + suffix] = source.content
    return files


def get_module_source(plugin: Any) -> str:
    """Return the source text of the module that defines `plugin`, or "" if it is unavailable."""
    with activate_plugin(plugin), suppress(OSError, TypeError, AttributeError, KeyError):
        return inspect.getsource(sys.modules[plugin.__module__])
    return ""


def _import_new_snapshot(module_name: str, study_directory: Path) -> _CodeSnapshot:
    for previous_snapshot in list(_latest_snapshots.values()):
        for name in list(previous_snapshot.loaded_modules):
            sys.modules.pop(name, None)
    snapshot = _CodeSnapshot(module_name, study_directory)
    snapshot.add_module(module_name)
    with _activate_snapshot(snapshot):
        importlib.import_module(module_name)
    # The module may have extended `sys.path`, which makes more of its imports resolvable.
    for name in list(snapshot.sources):
        snapshot.add_imports(name)
    return snapshot


@contextmanager
def _activate_snapshot(snapshot: _CodeSnapshot | None) -> Iterator[None]:
    if snapshot is not None:
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        for name in snapshot.sources.keys() - snapshot.loaded_modules.keys():
            sys.modules.pop(name, None)
        sys.modules.update(snapshot.loaded_modules)
    token = _active_snapshot.set(snapshot)
    try:
        yield
    finally:
        _active_snapshot.reset(token)


def _list_installed_names(import_root: Path) -> set[str]:
    """Return the top-level modules that an installer put in `import_root`. A source checkout has no RECORD file."""
    records = (distribution.read_text("RECORD") or "" for distribution in distributions(path=[str(import_root)]))
    return {name for record in records for name in re.findall(r"^(\w+)(?:/|\.py,)", record, re.MULTILINE)}


def _is_installed(spec: ModuleSpec) -> bool:
    """Return whether `spec` is a module of the standard library or of an installed package."""
    if spec.origin and not spec.has_location:  # a built-in or frozen module
        return True
    path = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    is_third_party = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_third_party or path.is_relative_to(sysconfig.get_path("stdlib"))
