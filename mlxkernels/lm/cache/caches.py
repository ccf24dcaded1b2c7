"""Attaches a `History` to mlx-lm's `ArraysCache`, and keeps it in step with that cache's rows.

The cache keeps its class and its `state`, so its files and its life after `undo` are stock.
"""

import array
import contextlib
import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import namespace
from mlxkernels.lm.cache.history import History, Options, settle

HISTORY = "_mlxkernels_history"  # an attribute of a cache
_ROLLS_BACK = "_mlxkernels_rolls_back"  # an attribute of the class whose methods keep it in step
_TOKENS = "_mlxkernels_tokens"  # an attribute of a prompt cache's first layer

defaults = Options(window=0, snapshots=0)  # the latest live patch's


def leaves(caches: Iterable[Any]) -> Iterator[Any]:
    """A prompt cache's entries, with every `CacheList` opened."""
    for cache in caches:
        if hasattr(cache, "caches"):
            yield from leaves(cache.caches)
        elif cache is not None:
            yield cache


def replaced(caches: Iterable[Any], kind: type | None, change: Callable[[Any], Any]) -> list[Any]:
    """A new prompt cache, with each entry of exactly this class changed. None means every class."""

    def new(cache: Any) -> Any:
        if not hasattr(cache, "caches"):
            return change(cache) if kind in (None, type(cache)) else cache
        group = copy.copy(cache)
        group.caches = tuple(map(new, cache.caches))
        return group

    return list(map(new, caches))


def remember(cache: Sequence[Any], tokens: Sequence[int]) -> None:
    """Notes the tokens that a cache holds, for prompt lookup and for the server's penalties."""
    with contextlib.suppress(AttributeError):  # a layer may have no cache
        setattr(cache[0], _TOKENS, array.array("q", tokens))  # quick to copy


def remembered(cache: Sequence[Any]) -> Sequence[int]:
    return getattr(cache[0], _TOKENS, []) if cache else []


def history_of(cache: Any) -> History | None:
    """None unless a patched layer owns this cache. It starts anew if others have set the state."""
    history = getattr(cache, HISTORY, None)
    if history is None or all(map(operator.is_, history.states, cache.cache)):
        return history
    return attach(cache, History(history.options, cache.cache))


def histories(caches: Iterable[Any]) -> list[History]:
    """Those of a prompt cache's recurrent layers."""
    return list(filter(None, map(history_of, leaves(caches))))


def attach(cache: Any, history: History) -> History:
    setattr(cache, HISTORY, history)
    return history


def adopt(cache: Any) -> History | None:
    """A patched layer's history. None if rollback is off, or the cache is mlx-vlm's."""
    if (history := history_of(cache)) is None and defaults.window and hasattr(cache, _ROLLS_BACK):
        return attach(cache, History(defaults, cache.cache))
    return history


def make_cache(stock: Callable[..., Sequence[Any]], *args: Any, **kwargs: Any) -> Sequence[Any]:
    caches = stock(*args, **kwargs)
    for cache in leaves(caches):
        adopt(cache)
    return caches


def _parts(caches: Sequence[Any]) -> list[tuple[History, int]]:
    """Empty if none of them has a history."""
    if not (known := histories(caches)):
        return []
    return [(history_of(c) or History(known[0].options, c.cache), c.batch_size) for c in caches]


def changes(owner: Any) -> list[tuple[Any, str, Any]]:
    """The attributes to set on `ArraysCache`, so that a history follows its cache's rows."""
    stock = {name: getattr(owner, name) for name in ("filter", "extract", "extend", "merge")}
    stock_nbytes = owner.nbytes.fget

    def filter_(self: Any, batch_indices: Any) -> None:
        history = history_of(self)
        stock["filter"](self, batch_indices)
        if history:
            attach(self, history.taken(np.array(batch_indices).tolist(), self.cache))

    def extract(self: Any, idx: int) -> Any:
        cache = stock["extract"](self, idx)
        # Copies, since a slice would keep the whole batch's states alive.
        cache.cache = list(map(namespace("mlx").contiguous, cache.cache))
        settle(cache.cache)
        if history := history_of(self):
            attach(cache, history.taken([idx], cache.cache))
        return cache

    def extend(self: Any, other: Any) -> None:
        parts = _parts([self, other])
        stock["extend"](self, other)
        if parts:
            attach(self, History.joined(parts, self.cache))

    def merge(cls: Any, caches: Sequence[Any]) -> Any:
        cache = stock["merge"].__func__(cls, caches)
        if parts := _parts(caches):
            attach(cache, History.joined(parts, cache.cache))
        return cache

    def nbytes(self: Any) -> int:
        return stock_nbytes(self) + (history.nbytes if (history := history_of(self)) else 0)

    methods = {"filter": filter_, "extract": extract, "extend": extend}
    others = {"merge": classmethod(merge), "nbytes": property(nbytes), _ROLLS_BACK: True}
    return [(owner, name, value) for name, value in (methods | others).items()]
