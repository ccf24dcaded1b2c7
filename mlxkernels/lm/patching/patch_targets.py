"""Places in mlx-lm and mlx-vlm that can be patched, and the means to look at them."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

MLX_LM, MLX_VLM = "mlx_lm", "mlx_vlm"
_ABSENT = object()

Change: TypeAlias = tuple[Any, str, Any]  # an owner, its attribute, and the new value


class Changed(Exception):
    """A library's code is not what the patch was written for."""


class Site(NamedTuple):
    """Changes that are made all together, or not at all."""

    summary: str
    changes: Sequence[Change]
    models: tuple[str, ...] = ()  # those that are then patched in full
    undo: Callable[[], object] = lambda: None  # for whatever it does besides its changes


class Finder(NamedTuple):
    """Checks one place in a library, and says what to replace there."""

    module: str  # it waits until this has been imported
    find: Callable[[], Site]  # raises `Changed`


@contextlib.contextmanager
def applied(changes: Sequence[Change]) -> Iterator[None]:
    originals = [_own(owner, name) for owner, name, _ in changes]
    for owner, name, value in changes:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for (owner, name, value), original in zip(changes[::-1], originals[::-1], strict=True):
            if _own(owner, name) is not value:
                continue  # someone else's later replacement is not ours to remove
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _own(owner: Any, name: str) -> Any:
    """An attribute as it is stored, and not one that a class inherits."""
    if inspect.isclass(owner):
        return vars(owner).get(name, _ABSENT)
    return getattr(owner, name, _ABSENT)


def is_installed(library: str) -> bool:
    return sys.modules.get(library) is not None or importlib.util.find_spec(library) is not None


def module(name: str, library: str = MLX_LM) -> ModuleType:
    try:
        return importlib.import_module(f"{library}.{name}")
    except ImportError as error:
        raise Changed(f"{library}.{name} cannot be imported ({error})") from error


def class_in(owner: ModuleType, name: str) -> Any:
    if not inspect.isclass(found := getattr(owner, name, None)):
        raise Changed(f"{owner.__name__} has no class {name}")
    return found


def function_in(owner: Any, name: str) -> Callable[..., Any]:
    function = getattr(owner, name, None)
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        raise Changed(f"{owner.__name__} has no function {name}")
    return function


def in_place(owner: ModuleType, name: str, ours: Callable[..., Any]) -> list[Change]:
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


def around(owner: Any, name: str, ours: Callable[..., Any]) -> Change:
    """As `in_place`, for any callable, but only for those who look it up in `owner`."""
    stock = getattr(owner, name)
    return owner, name, functools.wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


def parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def arguments_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Every parameter's value in this call, by name."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def require_parameters(owner: Any, name: str, expected: Sequence[str]) -> None:
    if (found := parameter_names(function_in(owner, name))) != list(expected):
        takes = f"takes ({', '.join(found)}), not ({', '.join(expected)})"
        raise Changed(f"{owner.__name__}.{name} {takes}")


def require_call(owner: Any, caller: str, callee: str) -> None:
    if callee not in inspect.unwrap(function_in(owner, caller)).__code__.co_names:
        raise Changed(f"{owner.__name__}.{caller} no longer calls {callee}")
