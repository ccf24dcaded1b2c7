"""Makes one product of the linear layers that read the same input, such as q, k and v.

Their weights move into one array, and each layer's own becomes a view of its rows there. So nothing
is held twice, and the model's parameters keep their names, shapes and values.
"""

import contextlib
import copy
import importlib
import itertools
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
    """It holds only while its layers do not change, as does a recording."""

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


def made(groups: Sequence[Group], known: dict[Hashable, Join]) -> list[Join]:
    """The join of each group. One that is not yet `known` is made, and added there."""
    keys = [tuple(map(id, group)) for group in groups]
    for key, group in zip(keys, groups, strict=True):
        if key not in known:
            known[key] = Join(group)
    return [known[key] for key in keys]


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
