"""`states_at`: one pass over the tokens, in pieces that end where a state is wanted."""

import operator
from collections.abc import Callable

from mlxkernels import _arrays
from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.inputs import map_tokens


def run(call: Call, dispatch: Callable[[Call], tuple[Array, ...]]) -> tuple[Array, ...]:
    xp, inputs, wanted = _arrays.namespace(call.kind), call.inputs, call.states_at or ()
    outputs, states, start, state = [], {}, 0, inputs.state
    for stop in sorted({*wanted, inputs[0].shape[1]}):
        piece = map_tokens(inputs, operator.itemgetter((slice(None), slice(start, stop))))
        if inputs.offsets is not None:
            piece = piece._replace(offsets=xp.clip(inputs.offsets - start, 0, stop - start))
        y, state = dispatch(call._replace(inputs=piece._replace(state=state), states_at=None))
        outputs.append(y)
        states[stop], start = state, stop
    y = outputs[0] if len(outputs) == 1 else xp.concatenate(outputs, axis=1)
    return (
        y,
        state,
        xp.stack([states[t] for t in wanted], axis=1) if wanted else state[:, None][:, :0],
    )
