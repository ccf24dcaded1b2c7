"""Notes what a recurrent layer feeds its ops, for its cache's history."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from mlxkernels import _states_at, _tuning
from mlxkernels._arrays import Array, is_traced, present
from mlxkernels._call import Call
from mlxkernels._explain import validated
from mlxkernels.lm import caches
from mlxkernels.lm.history import Feed, History, Replay, settle

Op: TypeAlias = Callable[..., tuple[Array, ...]]
Stock: TypeAlias = Callable[[Call], tuple[Array, ...]]


class _Step(NamedTuple):
    replay: Replay
    tokens: dict[str, Array]
    mask: Array | None
    at_stops: Array | None


class _LayerCall(threading.local):
    mask: Array | None = None
    history: History | None = None
    steps: dict[int, _Step]  # by the identity of the state that each gave


current = _LayerCall()


def layer_call(call: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps a layer's `__call__`, whose argument order differs from model to model."""
    names = list(inspect.signature(call).parameters)[1:]

    @functools.wraps(call)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Array:
        given = dict(zip(names, args, strict=False)) | kwargs
        cache: Any = given.get("cache")
        steps: dict[int, _Step] = {}
        history = caches.adopt(cache)
        current.mask, current.history, current.steps = given.get("mask"), history, steps
        try:
            y = call(self, *args, **kwargs)
        finally:
            current.mask, current.history, current.steps = None, None, {}
        if history:
            _record(history, cache, [steps.get(id(state)) for state in cache.cache], y.shape[1])
        return y

    return wrapper


def run(
    op: Op,
    tokens: dict[str, Array],
    state: Array | None,
    mask: Array | None,
    stock: Stock | None = None,
    **fixed: Any,
) -> tuple[Array, Array]:
    """`tokens` holds the [B, T, ...] arguments. `stock` is mlx-lm's Metal kernel for this call."""
    history = current.history
    stops = history.stops(next(iter(tokens.values())).shape[1]) if history else ()
    arguments = tokens | fixed | {"initial_state": state, "mask": mask, "states_at": stops or None}
    y, state, *more = _where_stock_wins(op, arguments, stock) or op(**arguments)
    if history:
        replay = functools.partial(op, **fixed)
        current.steps[id(state)] = _Step(replay, tokens, mask, more[0] if more else None)
    return y, state


def _where_stock_wins(op: Op, arguments: dict[str, Any], stock: Stock | None) -> tuple[Array, ...]:
    """Its results, or none. mlx-lm's kernels do not all honour a mask."""
    if stock is None or not _tuning.table() or arguments["mask"] is not None:
        return ()
    call = validated(op, **arguments)
    timed = _tuning.winner("metal", call)
    if not (timed and timed.stock_is_faster) or call.backend or call.variant:
        return ()
    return _states_at.run(call, stock) if call.states_at else stock(call)


def _record(history: History, cache: Any, by_slot: list[Any], T: int) -> None:
    """A call that cannot be replayed is left out, and the history then starts anew."""
    if None in by_slot:
        return
    replays, tokens, (mask, *_), at_stops = zip(*by_slot, strict=True)
    if mask is not None and at_stops[0] is not None and is_traced("mlx", [mask]):
        return
    if history.is_due():  # mlx-lm reads only one layer's counters, so the others' graphs would grow
        settle(present([cache.left_padding, cache.lengths]))
    history.add(Feed(tokens, mask, T), replays, cache.cache, at_stops)
