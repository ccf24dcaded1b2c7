"""Digests of a library's code, for the places where a trial cannot tell whether it has changed.

A digest covers the syntax tree. Comments, layout, docstrings and annotations do not count.
"""

import ast
import functools
import hashlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mlxkernels.lm.patching.patch_targets import Change, Changed, in_place

_UNKNOWN = "unknown"
_MEANINGLESS_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


def require_source(owner: Any, name: str, *known: str) -> None:
    """Raises `Changed` unless a function or a class has one of these digests."""
    _require(owner, name, _of_object(getattr(owner, name, None)), known)


def replacing(owner: Any, name: str, ours: Callable[..., Any], *known: str) -> list[Change]:
    """As `in_place`, for a function that must have one of these digests."""
    require_source(owner, name, *known)
    return in_place(owner, name, ours)


def require_definition(owner: ModuleType, name: str, *known: str) -> None:
    """As `require_source`, for a function whose source `mx.compile` may have hidden."""
    _require(owner, name, _definitions(owner).get(name, _UNKNOWN), known)


def _require(owner: Any, name: str, found: str, known: tuple[str, ...]) -> None:
    if found not in known:
        raise Changed(f"{owner.__name__}.{name} has been edited (its digest is {found})")


@functools.cache
def _definitions(owner: ModuleType) -> dict[str, str]:
    functions = [x for x in _statements(owner) if isinstance(x, ast.FunctionDef)]
    return {function.name: of_tree(function) for function in functions}


@functools.cache
def _of_object(code: Any) -> str:
    statements = _statements(code)
    return of_tree(statements[0]) if statements else _UNKNOWN


def _statements(code: Any) -> list[ast.stmt]:
    """Those of its source. There are none if that cannot be read."""
    try:
        source = inspect.getsource(code)
        if not source[:1].isspace():
            return ast.parse(source).body
        (block,) = ast.parse(f"if True:\n{source}").body  # a method is indented
    except (OSError, TypeError, SyntaxError, ValueError):
        return []
    assert isinstance(block, ast.If)
    return block.body


def of_tree(tree: ast.AST) -> str:
    return hashlib.sha256(repr(_meaning(tree)).encode()).hexdigest()[:8]


def _meaning(node: object) -> object:
    """The tree as nested lists. Unlike `ast.dump`, this is the same in every version of Python."""
    if isinstance(node, list):
        return [_meaning(child) for child in node if not _does_nothing(child)]
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        node = ast.Assign([node.target], node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    kept = sorted(fields.keys() - _MEANINGLESS_FIELDS)
    return [type(node).__name__, *(_meaning(fields[name]) for name in kept)]


def _does_nothing(node: object) -> bool:
    """Whether this is a docstring, a bare annotation or `pass`."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass) or (isinstance(node, ast.AnnAssign) and node.value is None)
