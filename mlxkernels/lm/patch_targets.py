"""Places in mlx-lm that can be patched, and checks that they are still as we know them."""

import ast
import functools
import hashlib
import importlib
import inspect
import re
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple


class Changed(Exception):
    """mlx-lm's code is not what the patch was written for."""


class Site(NamedTuple):
    """Changes that are made all together, or not at all."""

    summary: str
    changes: Sequence[tuple[Any, str, Any]]  # an owner, its attribute, and the new value
    models: tuple[str, ...] = ()  # those that are then patched in full


def module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"mlx_lm.{name}")
    except ImportError as error:
        raise Changed(f"mlx_lm.{name} cannot be imported ({error})") from error


def class_in(owner: ModuleType, name: str) -> Any:
    if not inspect.isclass(found := getattr(owner, name, None)):
        raise Changed(f"{owner.__name__} has no class {name}")
    return found


def function_in(owner: Any, name: str) -> Callable[..., Any]:
    function = getattr(owner, name, None)
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        raise Changed(f"{owner.__name__} has no function {name}")
    return function


def in_place(owner: ModuleType, name: str, ours: Callable[..., Any]) -> list[tuple[Any, str, Any]]:
    """The changes that send a function's calls to `ours`, also from those who imported it by name.

    `ours` takes the stock function, and then that function's arguments.
    """
    function: Any = function_in(owner, name)
    if function.__closure__:
        raise Changed(f"{owner.__name__}.{name} has been wrapped")
    stock = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    stock.__kwdefaults__, stock.__annotations__ = function.__kwdefaults__, function.__annotations__
    return [
        (function, "__wrapped__", stock),  # so that it keeps its signature and its source
        (function, "__kwdefaults__", {"_mlxkernels": functools.partial(ours, stock)}),
        (function, "__code__", _forward.__code__),
    ]


def _forward(*args: Any, _mlxkernels: Callable[..., Any], **kwargs: Any) -> Any:
    return _mlxkernels(*args, **kwargs)


def require_parameters(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    found, expected = (
        ", ".join(inspect.signature(function).parameters)
        for function in (function_in(owner, name), replacement)
    )
    if found != expected:
        raise Changed(f"{owner.__name__}.{name} takes ({found}), not ({expected})")


def require_call(owner: Any, caller: str, callee: str) -> None:
    if callee not in inspect.unwrap(function_in(owner, caller)).__code__.co_names:
        raise Changed(f"{owner.__name__}.{caller} no longer calls {callee}")


def require_source(owner: Any, name: str, expected: str) -> None:
    """For code that we replace with the same steps, where any edit could change the model."""
    if (found := _digest(getattr(owner, name, None))) != expected:
        raise Changed(f"{owner.__name__}.{name} has been edited (its digest is {found})")


def require_definition(owner: ModuleType, name: str, expected: str) -> None:
    """The same for a function that `mx.compile` may have wrapped, and so hidden its source."""
    if (found := _definitions(owner).get(name, "unknown")) != expected:
        raise Changed(f"{owner.__name__}.{name} has been edited (its digest is {found})")


@functools.cache
def _definitions(owner: ModuleType) -> dict[str, str]:
    try:
        statements = ast.parse(inspect.getsource(owner)).body
    except (OSError, TypeError):
        return {}
    return {x.name: _hashed(ast.unparse(x)) for x in statements if isinstance(x, ast.FunctionDef)}


@functools.cache
def _digest(function: Any) -> str:
    try:
        return _hashed(inspect.getsource(function))
    except (OSError, TypeError):
        return "unknown"


def _hashed(source: str) -> str:
    return hashlib.sha256(re.sub(r"#.*|[\s,]", "", source).encode()).hexdigest()[:8]
