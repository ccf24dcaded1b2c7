"""Places in mlx-lm that can be patched, and checks that they are still as we know them."""

import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple


class Changed(Exception):
    """mlx-lm's code is not what the patch was written for."""


class Site(NamedTuple):
    module: ModuleType
    replacements: dict[str, Callable[..., Any]]
    op: str
    models: tuple[str, ...]


def model_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"mlx_lm.models.{name}")
    except ImportError as error:
        raise Changed(f"mlx_lm.models.{name} cannot be imported ({error})") from error


def function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    function = getattr(module, name, None)
    if not inspect.isfunction(function):
        raise Changed(f"{module.__name__} has no function {name}")
    return function


def require_parameters(module: ModuleType, name: str, replacement: Callable[..., Any]) -> None:
    found, expected = (
        ", ".join(inspect.signature(function).parameters)
        for function in (function_in(module, name), replacement)
    )
    if found != expected:
        raise Changed(f"{module.__name__}.{name} takes ({found}), not ({expected})")


def require_call(module: ModuleType, caller: str, callee: str) -> None:
    if callee not in inspect.unwrap(function_in(module, caller)).__code__.co_names:
        raise Changed(f"{module.__name__}.{caller} no longer calls {callee}")
