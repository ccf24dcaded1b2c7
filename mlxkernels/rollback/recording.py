"""Runs the ops of a recurrent layer, and notes what they were fed for its cache's history."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, namespace, present
from mlxkernels.core.kernel import DIRECTIONS
from mlxkernels.core.op import AnyOp, Op, OptionsT, Results
from mlxkernels.core.tracing import is_traced, mlx_probe
from mlxkernels.rollback import caches
from mlxkernels.rollback.replay_log import Feed, History, Replay, settle
from mlxkernels.rollback.routine import Routine, routine_for
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call

# mlx-lm's own Metal kernel for a call. It takes the op's inputs.
Stock: TypeAlias = Callable[[Any], Results]
_Note: TypeAlias = tuple[Replay, Sequence[Array], Array | None, Array | None]

_ATTRIBUTE = "_mlxkernels_layer"


class _Inputs(Protocol):
    """The inputs of any op that a recurrent layer runs."""

    @property
    def state(self) -> Array | None: ...
    @property
    def mask(self) -> Array | None: ...


class _Layer:
    """What is known of a layer while it runs. A cache keeps it from one token to the next.

    Its tables are keyed by the identity of the state that an op gave.
    """

    __slots__ = ("earlier", "history", "mask", "notes", "routines", "surroundings")

    def __init__(self, surroundings: Hashable = None) -> None:
        self.surroundings = surroundings  # all that its routines depend on, besides their inputs
        self.mask: Array | None = None
        self.history: History | None = None
        # The state is held too, so that no other array can take its identity.
        self.routines: dict[int, tuple[Routine, Array]] = {}
        self.earlier = self.routines  # those of the call before
        self.notes: dict[int, _Note] = {}  # the replay, tokens, mask, and states at the stops

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a cache has states of its own, and so starts with no routine."""
        return _Layer, ()


class _Thread(threading.local):
    layer: _Layer | None = None


_thread = _Thread()


def layer_mask() -> Array | None:
    """The mask that the running layer was given."""
    return None if _thread.layer is None else _thread.layer.mask


def is_noting() -> bool:
    """Whether the running layer's cache has a history."""
    return _thread.layer is not None and _thread.layer.history is not None


def layer_call(call: Callable[..., Any], ops: Sequence[AnyOp]) -> Callable[..., Any]:
    """Wraps a layer's `__call__`, whose argument order differs from model to model.

    At the layer's first call, the kernels of all its `ops` are built together.
    """
    names = list(inspect.signature(call).parameters)[1:]
    cache_at, mask_at = (names.index(x) if x in names else len(names) for x in ("cache", "mask"))
    variables = tuple(dict.fromkeys(name for op in ops for name in op.variables))
    mx, may_be_tracing = namespace("mlx"), mlx_probe().may_be_tracing
    ready_for: set[bool] = set()

    @functools.wraps(call)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        cache = args[cache_at] if cache_at < len(args) else kwargs.get("cache")
        mask = args[mask_at] if mask_at < len(args) else kwargs.get("mask")
        is_training = cache is None and self.training
        if is_training not in ready_for:
            dispatch.get_ready(ops, DIRECTIONS if is_training else ["forward"])
            ready_for.add(is_training)

        if hasattr(cache, "cache") and not may_be_tracing():
            surroundings = id(self), mx.default_device(), *map(environment.raw_value, variables)
            layer = getattr(cache, _ATTRIBUTE, None)
            if layer is None or layer.surroundings != surroundings:
                layer = _Layer(surroundings)
                setattr(cache, _ATTRIBUTE, layer)
        else:
            layer = _Layer()
        layer.mask, layer.history = mask, caches.adopt(cache)
        layer.earlier, layer.routines = layer.routines, {}
        outer, _thread.layer = _thread.layer, layer
        try:
            y = call(self, *args, **kwargs)
            if layer.history:
                _record(layer, layer.history, cache, y.shape[1])
        finally:
            _thread.layer = outer
            layer.mask, layer.history, layer.earlier, layer.notes = None, None, {}, {}
        return y

    return wrapper


def run(
    op: Op[Any, Any, OptionsT],
    inputs: _Inputs,
    options: OptionsT,
    stock: Stock | None = None,
) -> tuple[Any, Any]:
    """Runs an op that has one output and one state.

    `stock` runs in its place where `mlxkernels tune` found that faster.
    """
    state, mask = inputs.state, inputs.mask
    if mask is not None:
        stock = None  # mlx-lm's kernels do not all honour a mask
    layer = _thread.layer
    if layer is None:
        y, state = dispatch.run(Call(op, inputs, options), stock)
        return y, state

    at_stops = None
    routine, _ = layer.earlier.get(id(state), (None, None))
    if routine is not None and routine.fits(inputs, options):
        y, state = stock(inputs) if stock and routine.stock_is_faster else routine.run(inputs)
    else:
        call = Call(op, inputs, options)
        routine = routine_for(call)
        stops = layer.history.stops(routine.length) if layer.history else ()
        y, state, *more = dispatch.run(call._replace(states_at=stops) if stops else call, stock)
        at_stops = more[0] if stops else None
    layer.routines[id(state)] = routine, state
    if layer.history:
        replay = routine.recipe, routine.parameters_of(inputs)
        layer.notes[id(state)] = replay, routine.tokens_of(inputs), mask, at_stops
    return y, state


def _record(layer: _Layer, history: History, cache: Any, T: int) -> None:
    """A call that cannot be replayed is left out, and the history then starts anew."""
    by_slot: list[Any] = list(map(layer.notes.get, map(id, cache.cache)))
    if not all(by_slot):
        return
    replays, tokens, masks, at_stops = zip(*by_slot, strict=True)
    mask = masks[0]
    if mask is not None and at_stops[0] is not None and is_traced("mlx", [mask]):
        return
    # mlx-lm reads only one layer's counters, so the others' graphs would grow.
    if (cache.left_padding is not None or cache.lengths is not None) and history.is_due():
        settle(present([cache.left_padding, cache.lengths]))
    history.add(Feed(tokens, mask, T), replays, cache.cache, at_stops)
