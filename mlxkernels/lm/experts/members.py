"""Tells cheaply whether a block still has the same modules and arrays, and keeps none alive."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any


def members_of(layer: Any) -> list[Any]:
    """Every module and array in a block, level by level."""
    members = list(layer.values())
    for member in members:
        if isinstance(member, dict):
            members += member.values()
    return members


class Members:
    """Once one of them dies, another object may take its id. `expire` must then drop this."""

    def __init__(self, layer: Any, expire: Callable[[object], object]) -> None:
        members = members_of(layer)
        self._ids = list(map(id, members))
        self._watched = [weakref.ref(x, expire) for x in (layer, *members)]
        self._modules = [x for x in self._watched if isinstance(x(), dict)]

    def if_unchanged(self) -> list[Any] | None:
        """What `members_of` gives, without a loop in Python."""
        modules: Iterable[Any] = map(operator.call, self._modules)
        members = list(itertools.chain.from_iterable(map(dict.values, modules)))
        return members if list(map(id, members)) == self._ids else None
