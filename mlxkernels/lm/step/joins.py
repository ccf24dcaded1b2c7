"""Makes one product of the linear layers that read the same input, such as q, k and v.

Their weights move into one array, and each layer's own becomes a view of its rows there. So nothing
is held twice, and the model's parameters keep their names, shapes and values.
"""

import contextlib
import copy
import importlib
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.step import edits

MOST_BYTES = 2**30  # of a joined weight, which exists twice while it is made
_BY_ROW = {"weight", "scales", "biases", "bias"}  # these have a row for each output

Group: TypeAlias = Sequence[Any]  # of linear layers


def _every_product(ours: Callable[..., Array]) -> list[edits.Interception]:
    nn = importlib.import_module("mlx.nn")
    return [(layer, "__call__", ours) for layer in (nn.Linear, nn.QuantizedLinear)]


def _layout(layer: Any) -> tuple[Any, ...]:
    """Layers can be joined if this is equal."""
    settings = [getattr(layer, name, None) for name in ("mode", "bits", "group_size")]
    return type(layer), *settings, *((name, x.shape[1:], x.dtype) for name, x in layer.items())


@contextlib.contextmanager
def found() -> Iterator[list[Group]]:
    """Watches a model run. Afterwards the list has the groups that can be joined."""
    calls: list[tuple[Any, Array, int]] = []
    edit_counts, groups = Counter[int](), list[Group]()

    def note(stock: Callable[..., Array], layer: Any, x: Array) -> Array:
        # For several tokens, a part of a joined result has gaps. MLX would copy it for a kernel
        # of ours, which costs the launch that joining has saved.
        is_for_us = sys._getframe(2).f_globals.get("__name__", "").startswith("mlxkernels.")
        if not is_for_us or x.size == x.shape[-1]:
            calls.append((layer, x, edit_counts[id(x)]))
        return stock(layer, x)

    with edits.intercepted(_every_product(note), lambda number: edit_counts.update([number])):
        yield groups
    uses = Counter(id(x) for layer, _, _ in calls for x in layer.values())
    readers: dict[Hashable, list[Any]] = {}
    for layer, x, edit_count in calls:
        if layer.keys() <= _BY_ROW and all(uses[id(array)] == 1 for array in layer.values()):
            readers.setdefault((id(x), edit_count, _layout(layer)), []).append(layer)
    for group in readers.values():
        if len(group) > 1 and sum(layer["weight"].nbytes for layer in group) <= MOST_BYTES:
            groups.append(group)


class Join:
    def __init__(self, group: Group) -> None:
        mx, layer_class = namespace("mlx"), type(group[0])
        # `copy.copy` would leave a note in the class, which counts as a change of the model.
        self.group, self.layer = group, dict.__new__(layer_class)
        vars(self.layer).update(vars(group[0]))
        self.starts = list(itertools.accumulate(len(layer["weight"]) for layer in group[:-1]))
        for name in group[0]:
            self.layer[name] = mx.concatenate([layer[name] for layer in group])
            ends = [0, *self.starts, len(self.layer[name])]
            views = [self.layer[name][first:end] for first, end in itertools.pairwise(ends)]
            mx.eval(views)
            for layer, view in zip(group, views, strict=True):
                edits.repoint(layer[name], view)
        self._arrays, self._layout = _arrays_of(group), _layout(group[0])
        self._watch = edits.Watch(self._arrays)

    def holds(self) -> bool:
        is_same = list(map(id, _arrays_of(self.group))) == list(map(id, self._arrays))
        return is_same and not self._watch.edited and _layout(self.group[0]) == self._layout


def _arrays_of(group: Group) -> list[Array]:
    return [x for layer in group for x in layer.values()]


# A model and the one inside it have the same layers. A join lives while a recording needs it.
_made: "weakref.WeakValueDictionary[Hashable, Join]" = weakref.WeakValueDictionary()


def forget() -> None:
    """Without the patch, an edit is not seen."""
    _made.clear()


def of(group: Group) -> Join:
    key = tuple(map(id, group))
    if (join := _made.get(key)) is None or not join.holds():
        join = _made[key] = Join(group)
    return join


def in_use(joins: Sequence[Join]) -> contextlib.AbstractContextManager[None]:
    """The first layer of a join to be called computes all, and the others take their parts."""
    places = {id(layer): (join, i) for join in joins for i, layer in enumerate(join.group)}
    outputs: dict[int, tuple[Array, dict[Join, list[Array]]]] = {}  # by the input, which it keeps

    def multiply(stock: Callable[..., Array], layer: Any, x: Array) -> Array:
        if id(layer) not in places:
            return stock(layer, x)
        (join, index), (_, parts) = places[id(layer)], outputs.setdefault(id(x), (x, {}))
        if join not in parts:
            parts[join] = namespace("mlx").split(stock(join.layer, x), join.starts, axis=-1)
        return copy.copy(parts[join][index])

    return edits.intercepted(_every_product(multiply), lambda number: outputs.pop(number, None))
