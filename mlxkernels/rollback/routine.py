"""The plans that a cache keeps for its layer's ops, so that the next token needs no look-up."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from mlxkernels.algorithms import layers
from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.rollback.replay_log import Operands, Replay
from mlxkernels.runtime.plans import Plan

_ATTRIBUTE = "_mlxkernels_routines"
_VARIABLES = tuple(dict.fromkeys(name for op in layers.OPS for name in op.variables))


class Routine:
    """A plan, and the call that it last ran.

    It fits a call that hands it the very parameters and states, and tokens of the same shapes.
    """

    __slots__ = ("_shapes", "replay", "run", "states")

    def __init__(self, plan: Plan, replay: Replay, tokens: Operands, mask: Array | None) -> None:
        self.run, self.replay = plan.untraced, replay
        self._shapes = [x if x is None else (x.shape, x.dtype) for x in (*tokens, mask)]
        self.states: Sequence[Array] = ()

    def fits(self, options: Hashable, varying: Operands, kept: Operands) -> bool:
        """`varying` are the tokens and the mask, and `kept` the parameters and the states."""
        replay = self.replay
        try:
            shapes = [x if x is None else (x.shape, x.dtype) for x in varying]
            return (
                shapes == self._shapes
                and options == replay.options
                and all(map(operator.is_, kept, (*replay.parameters, *self.states)))
            )
        except (AttributeError, TypeError, ValueError):
            return False  # some argument is malformed, and the checks will say which


class Routines(dict[int, Routine]):
    """Each stands under the first slot of the cache that its op takes."""

    surroundings: Hashable = None  # all that their plans depend on, besides their inputs

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a cache has states of its own, and so starts with no routine."""
        return Routines, ()


def routines_of(cache: Any) -> Routines:
    """Those that still hold. Inside a transformation, and for a list, none are kept."""
    if not hasattr(cache, "cache") or mlx_probe().may_be_tracing():
        return Routines()
    surroundings = namespace("mlx").default_device(), *map(environment.raw_value, _VARIABLES)
    routines = getattr(cache, _ATTRIBUTE, None)
    if routines is None or routines.surroundings != surroundings:
        routines = Routines()
        routines.surroundings = surroundings
        setattr(cache, _ATTRIBUTE, routines)
    return routines
