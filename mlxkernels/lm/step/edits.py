"""Tells when an MLX array is edited in place, which Python alone cannot see afterwards.

Such an edit points the array's Python object at a new node of the graph. So the methods that do
that are wrapped. On a CPU the link to MLX compares the nodes, and none of this is installed.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.patching.patch_targets import Finder, Site, applied

_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_METHODS = ["__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())]

Listener: TypeAlias = Callable[[int], object]  # it is told the id of each array that is edited
# An owner, its function's name, and ours. That takes the stock function and then its arguments.
Interception: TypeAlias = tuple[Any, str, Callable[..., Any]]

_listeners: dict[object, Listener] = {}
_watches: dict[int, dict[object, set[int]]] = {}  # by an array's id, where to note its edit
_intercepting, _watching = threading.RLock(), threading.RLock()


def _telling(stock: Callable[..., Any]) -> Callable[..., Any]:
    def edit(array: Array, *arguments: Any) -> Any:
        number = id(array)
        if number in _watches:
            for edited in [*_watches.get(number, {}).values()]:
                edited.add(number)
        if _listeners:
            for listener in [*_listeners.values()]:
                listener(number)
        return stock(array, *arguments)

    return functools.update_wrapper(edit, stock, updated=())


def _find() -> Site:
    array = namespace("mlx").array
    changes = [
        (array, name, _telling(vars(array)[name])) for name in _METHODS if name in vars(array)
    ]
    return Site("an edit of a weight in place is seen by a compiled step", changes)


FINDER = Finder("mlx.nn", _find)


class Watch:
    """Notes which of some arrays are edited while it lives. The caller keeps the arrays alive."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        watched, key = set(map(id, arrays)), object()
        self.edited = set[int]()
        with _watching:
            for number in watched:
                _watches.setdefault(number, {})[key] = self.edited
        weakref.finalize(self, _stop_watching, watched, key)


def _stop_watching(watched: set[int], key: object) -> None:
    with _watching:
        for number in watched:
            del _watches[number][key]
            if not _watches[number]:
                del _watches[number]


def repoint(array: Array, equal: Array) -> None:
    """Has `array` stand for another node with the same values. That counts as no edit."""
    assign = namespace("mlx").array.__setitem__
    getattr(assign, "__wrapped__", assign)(array, slice(None), equal)


@contextlib.contextmanager
def intercepted(places: Sequence[Interception], on_edit: Listener) -> Iterator[None]:
    """For a while, this thread's calls of some functions go to ours."""
    thread, key = threading.get_ident(), object()

    def either(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                return ours(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        return call

    with _intercepting:
        changes = [(x, name, either(getattr(x, name), ours)) for x, name, ours in places]
        _listeners[key] = on_edit
        try:
            with applied(changes):
                yield
        finally:
            del _listeners[key]
