"""Static analysis of a user's Python source: its imports, and a canonical form for hashing."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from typing import Any


def parse_source(source: bytes) -> ast.AST:
    """Return the syntax tree of `source`, or a constant node that holds `source` if it is not valid Python."""
    try:
        return ast.parse(source)
    except SyntaxError, ValueError:  # importing the module reports the error, if it is ever imported
        return ast.Constant(source)


def iter_imported_names(source: bytes, package: str) -> Iterator[str]:
    """Yield every dotted name that `source` may import, also inside functions. `package` resolves relative imports."""
    for node in ast.walk(parse_source(source)):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                with suppress(ImportError):
                    absolute_name = resolve_name("." * level + (module or ""), package)
                    yield from (f"{absolute_name}.{alias.name}" for alias in aliases)
            case ast.Call(function, [ast.Constant(str(name)), *_]) if "import" in ast.unparse(function):
                yield name


def normalize_syntax_tree(node: Any) -> Any:
    """Return `node` as nested lists, without docstrings or the empty fields that differ between Python versions.

    The result is hashed into the names of weights files, so it must not change.
    """
    if isinstance(node, list):
        return [normalize_syntax_tree(child) for child in node if not _is_constant_statement(child)]
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, normalize_syntax_tree(value))
        for name, value in ast.iter_fields(node)
        if value is not None and value != [] and (name, value) != ("is_lazy", 0)  # is_lazy is new in Python 3.15
    ]
    return [type(node).__name__, *fields]


def _is_constant_statement(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
