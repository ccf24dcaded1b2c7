"""All that a model's Python reads: its modules, settings, weights, classes and libraries.

A recording holds only while none of that has changed, which is checked at every step.
"""

import copy
import dataclasses
import functools
import importlib
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.step import contents
from mlxkernels.lm.step.errors import NotRecordable
from mlxkernels.lm.step.watching import LIBRARIES

_IS_HEAP_TYPE = 1 << 9  # in a class's flags: it was made by Python code, and so can be changed
_UNWATCHABLE: tuple[type, ...] = (np.ndarray, deque, defaultdict, bytearray, *weakref.ProxyTypes)


class Snapshot:
    """It does not hold the model itself, so that the model can die with all that it holds.

    `store` is the model's attribute in which the recordings lie. It does not count. Without the
    C++ `link`, the checks are those of `contents.py`.
    """

    def __init__(self, link: Any, model: Any, store: object) -> None:
        self._checks = link or contents
        self._module_class = importlib.import_module("mlx.nn").Module
        self._objects: list[Any] = []
        self._arrays: list[Array] = []
        self._visited = {id(model), id(store)}
        self._code: set[CodeType] = set()
        self._add_all([namespace("mlx").array, type(model), *model.values(), *vars(model).values()])
        self._take(model, store)

    def holds(self, model: Any, store: object) -> bool:
        is_same = self._checks.has_contents(model, self._objects, store, self._contents)
        return bool(is_same and self._has_same_values())

    def add_code(
        self, model: Any, store: object, ran: Mapping[CodeType, dict[str, Any]], classes: set[type]
    ) -> None:
        """Takes in the globals of some code, what it names there, and some more classes."""
        for code in ran.keys() - self._code:
            self._add_namespace(ran[code], code.co_names)
        self._code |= ran.keys()
        self._add_all(classes)
        self._take(model, store)

    def lists(self) -> list[tuple[list[Any], int]]:
        """Each of the model's lists, with its present length."""
        return [(x, len(x)) for x in self._objects if type(x) is list]

    def _take(self, model: Any, store: object) -> None:
        checks, arrays = self._checks, self._arrays
        self._contents = checks.contents(model, self._objects, store)
        self._has_same_values: Callable[[], bool] = (
            contents.Values(arrays).are_same
            if checks is contents
            else functools.partial(checks.are_same_arrays, arrays, list(map(copy.copy, arrays)))
        )

    def _add_namespace(self, names: dict[str, Any], used: tuple[str, ...]) -> None:
        if id(names) not in self._visited:
            self._visited.add(id(names))
            self._objects.append(names)
        pending, seen = [names], {id(names)}
        while pending:
            values = [x[name] for x in [pending.pop()] for name in used if name in x]
            for value in values:
                if isinstance(value, ModuleType) and id(vars(value)) not in seen:
                    seen.add(id(vars(value)))
                    if f"{value.__name__}.".startswith(LIBRARIES):
                        pending.append(vars(value))
                        self._add_namespace(vars(value), ())
            is_ours = names["__name__"].startswith("mlxkernels.")  # whose tables are only caches
            self._add_all(x for x in values if not (is_ours and isinstance(x, dict | list)))

    def _add_all(self, objects: Iterable[Any]) -> None:
        pending = list(objects)
        while pending:
            if id(x := pending.pop()) not in self._visited:
                pending += self._add(x)

    def _add(self, x: Any) -> Iterable[Any]:
        """Watches an object if it can change, and gives those that it leads to."""
        if type(x) is namespace("mlx").array:
            self._visited.add(id(x))
            self._arrays.append(x)
            return ()
        if issubclass(type(x), _UNWATCHABLE):
            raise NotRecordable(f"a change to its {type(x).__name__} could not be seen")
        if isinstance(x, functools.partial):
            return x.func, x.args, x.keywords
        if isinstance(x, tuple) or type(x) is MethodType:
            return x if isinstance(x, tuple) else (x.__func__, x.__self__)
        if (inside := self._inside(x)) is None:
            return ()
        self._visited.add(id(x))
        self._objects.append(x)
        return inside

    def _inside(self, x: Any) -> Iterable[Any] | None:
        if isinstance(x, self._module_class):
            return [type(x), *x.values(), *vars(x).values()]
        if isinstance(x, dict | list):
            return [type(x), *(x.values() if isinstance(x, dict) else x)]
        if type(x) is CellType:
            return ()
        if type(x) is FunctionType:
            return [*(x.__closure__ or ()), x.__kwdefaults__]
        if isinstance(x, type):
            if not x.__flags__ & _IS_HEAP_TYPE or x.__module__.startswith("mlxkernels."):
                return None
            return [*x.__mro__, *(vars(x).get(name) for name in ("__call__", "update_and_fetch"))]
        is_settings = dataclasses.is_dataclass(x) or isinstance(x, SimpleNamespace)
        is_model_code = type(x).__module__.startswith(("mlx_lm.models.", "mlx_vlm.models."))
        is_ours = type(x).__module__.startswith("mlxkernels.")
        if (is_settings or is_model_code) and hasattr(x, "__dict__") and not is_ours:
            return [type(x), *vars(x).values()]
        return None
