"""The plan that a cache keeps for each op of its layer, so that the next token needs no look-up.

An op that is handed the very state that it last gave, by the same layer, is continuing a sequence.
If its options and the shapes and dtypes of its inputs are as before, then so is its plan.
"""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array
from mlxkernels.core.op import AnyOp, Results, Role
from mlxkernels.runtime import dispatch, plans, registry
from mlxkernels.runtime.call import AnyCall, Call

_MOST_TOKENS = 2  # no history splits a call this short, whatever its window


class Recipe(NamedTuple):
    """How to call an op again. It holds the op's name, since caches get copied and pickled."""

    op: str
    options: Hashable
    names: Sequence[str]  # of the inputs for each token, and then of the parameters

    def replay(self, operands: Sequence[Array], state: Array | None, mask: Array | None) -> Array:
        """The state after these tokens."""
        op = registry.op(self.op)
        carried = {op.states[0]: state, op.declared(Role.MASK)[0]: mask}
        inputs = op.record(**dict(zip(self.names, operands, strict=True)), **carried)
        return dispatch.run(Call(op, inputs, self.options))[1]


class Routine:
    """A plan, with what a layer needs to repeat it and to note its inputs."""

    def __init__(self, call: AnyCall, plan: plans.Plan) -> None:
        op, inputs = call.op, call.inputs
        tokens, parameters = op.given(inputs, Role.TOKENS), op.given(inputs, Role.PARAMETER)
        self.recipe = Recipe(op.name, call.options, (*tokens, *parameters))
        self.tokens_of, self.parameters_of = _picker(op, tokens), _picker(op, parameters)
        self.stock_is_faster = plan.stock_is_faster

        self.length = op.first(inputs, Role.TOKENS).shape[1]
        self._expected = call.options, [x if x is None else (x.shape, x.dtype) for x in inputs]
        bare, prepare = plan.untraced, plan.prepare
        self.run: Callable[[Any], Results] = (
            bare if prepare is None else lambda inputs: bare(prepare(inputs))
        )

    def fits(self, inputs: Any, options: Hashable) -> bool:
        """Whether a call that continues this routine's sequence can take its plan."""
        try:
            found = options, [x if x is None else (x.shape, x.dtype) for x in inputs]
            return found == self._expected and self.length <= _MOST_TOKENS
        except (AttributeError, TypeError, ValueError):
            return False  # some argument is malformed, and the checks will say which


_routines: weakref.WeakKeyDictionary[plans.Plan, Routine] = weakref.WeakKeyDictionary()


def routine_for(call: AnyCall) -> Routine:
    plan = plans.find(call)
    if (routine := _routines.get(plan)) is None:
        routine = _routines[plan] = Routine(call, plan)
    return routine


def _picker(op: AnyOp, names: Iterable[str]) -> Callable[[Any], Sequence[Array]]:
    """Gives a tuple of these inputs, however few they are."""
    places = [list(op.inputs).index(name) for name in names]
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
