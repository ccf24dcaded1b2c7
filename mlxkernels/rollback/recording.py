"""Runs the ops of a recurrent layer on its cache, and notes what they were fed for its history."""

import functools
from collections.abc import Hashable
from typing import Any

from mlxkernels.algorithms.layers import parts_of_layer
from mlxkernels.core.arrays import Array, present
from mlxkernels.core.kernel import DIRECTIONS, Rivals
from mlxkernels.core.op import IN_PARTS, AnyOp, Results
from mlxkernels.core.tracing import is_traced
from mlxkernels.rollback import caches
from mlxkernels.rollback.replay_log import Feed, Operands, Replay, settle
from mlxkernels.rollback.routine import Routine, routines_of
from mlxkernels.runtime import dispatch, plans
from mlxkernels.runtime.call import Call, Request
from mlxkernels.runtime.plans import Plan

# The gradient of a fused kernel would have to run the op's parts a second time.
_FOR_TRAINING = Request(IN_PARTS, "training", binding=True)
_NO_STATES = [None] * 4  # no layer has more slots


def taps_of(conv: Any) -> tuple[Array, Array | None]:
    """The weight and any bias of a depthwise `nn.Conv1d`."""
    return conv["weight"], conv.get("bias")


class LayerCall:
    """One call of a layer. Its ops take the cache's slots in order, and `finish` writes them back.

    The cache is mlx-lm's `ArraysCache`, a list, or None.
    """

    def __init__(
        self, layer: Any, x: Array, mask: Array | None, cache: Any, rivals: Rivals | None = None
    ) -> None:
        self._cache, self._rivals, self._length = cache, rivals, x.shape[1]
        if mask is None and getattr(cache, "lengths", None) is not None:
            mask = cache.make_mask(self._length)
        self._mask, self._history, self._routines = mask, caches.adopt(cache), routines_of(cache)
        self._stops = self._history.stops(self._length) if self._history else ()
        self._is_training = cache is None and layer.training
        self._before: Operands = _NO_STATES if cache is None else getattr(cache, "cache", cache)
        self._states: list[Array] = []
        self._at_stops: list[Array] = []
        self._tokens: list[Operands] = []
        self._replays: list[Replay] = []

    def run(self, op: AnyOp, options: Hashable, tokens: Operands, parameters: Operands) -> Any:
        """The op's output. Its inputs are the tokens, the parameters, its states and the mask."""
        first, mask = len(self._states), self._mask
        kept = *parameters, *self._before[first : first + len(op.states)]
        inputs, routine = op.record(*tokens, *kept, mask), self._routines.get(op)
        if routine and not self._stops and routine.fits(options, (*tokens, mask), kept):
            y, *states = routine.run(inputs)
        else:
            plan, (y, *states) = self._planned(op, inputs, options)
            states, at_stops = states[: len(op.states)], states[len(op.states) :]
            self._at_stops += at_stops
            routine = Routine(
                plan, Replay(op.name, options, parameters, self._rivals), tokens, mask
            )
            if plan.prepare is None and kept[-1] is not None:  # a first call has a plan of its own
                self._routines[op] = routine
        routine.states = states
        self._states += states
        self._tokens.append(tokens)
        self._replays.append(routine.replay)
        return y

    def _planned(self, op: AnyOp, inputs: Any, options: Hashable) -> tuple[Plan, Results]:
        _get_ready(op, options, self._is_training)
        variant = _FOR_TRAINING if self._is_training else None
        plan = plans.find(Call(op, inputs, options, variant=variant, rivals=self._rivals))
        return plan, plan.run_unprepared(inputs, self._stops)

    def finish(self) -> None:
        cache, history, mask = self._cache, self._history, self._mask
        if cache is None:
            return
        for slot, state in enumerate(self._states):
            cache[slot] = state
        if hasattr(cache, "advance"):
            cache.advance(self._length)
        # A call that cannot be replayed is left out, and the history then starts anew.
        if history is None or (self._stops and mask is not None and is_traced("mlx", [mask])):
            return
        # mlx-lm reads only one layer's counters, so the others' graphs would grow.
        if (cache.left_padding is not None or cache.lengths is not None) and history.is_due():
            settle(present([cache.left_padding, cache.lengths]))
        feed = Feed(self._tokens, mask, self._length)
        history.add(feed, self._replays, self._states, self._at_stops)


@functools.lru_cache(maxsize=32)
def _get_ready(op: AnyOp, options: Hashable, is_training: bool) -> None:
    """At a layer's first call, the kernels of all its parts are built together."""
    parts = parts_of_layer(op, options)
    if is_training:
        dispatch.get_ready(parts, DIRECTIONS)
    else:
        dispatch.get_ready([*parts, op], ["forward"])
