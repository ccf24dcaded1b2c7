"""Times one kernel for a race, on blank inputs, and by the measure that generation feels."""

import dataclasses
import functools
from time import perf_counter
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, Shaped, Spec, dtype_in, namespace, present
from mlxkernels.core.kernel import AnyKernel, AnySignature, Run
from mlxkernels.core.op import Results, Role
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.runtime import states_at

_MOST_TOKENS = 512


def shortened(signature: AnySignature) -> AnySignature:
    """The call on its last tokens, with the states that all but a sequence's first call have."""
    op, specs = signature.op, signature.specs
    dropped = max(op.first(specs, Role.TOKENS).shape[1] - _MOST_TOKENS, 0)
    changes = {
        name: Spec((x.shape[0], min(x.shape[1], _MOST_TOKENS), *x.shape[2:]), x.dtype)
        for name, x in op.given(specs, Role.TOKENS, Role.MASK).items()
    }
    changes |= dict(zip(reversed(op.states), reversed(signature.results), strict=False))
    specs = op.for_race(specs._replace(**changes), signature.options)
    stops = tuple(stop - dropped for stop in signature.stops if stop > dropped)
    return dataclasses.replace(signature, specs=specs, kind="mlx", traced=False, stops=stops)


class Blanks(NamedTuple):
    """Zeros, and no masked token, unless the op's time depends on its values."""

    inputs: Any
    cotangents: Results

    @classmethod
    def of(cls, signature: AnySignature) -> "Blanks":
        results = signature.results if signature.direction == "backward" else ()
        inputs = signature.op.map(signature.specs, _blank)
        if signature.op.typical is not None:
            inputs = signature.op.typical(namespace("mlx"), inputs)
        return cls(inputs, list(map(_blank, results)))


def _blank(like: Shaped) -> Array:
    mx = namespace("mlx")
    return mx.full(like.shape, like.dtype == "bool", dtype_in(mx, like.dtype))


class Runner:
    """A kernel as a plan would run it. One that takes no stops is called for each piece."""

    def __init__(self, kernel: AnyKernel, signature: AnySignature, blanks: Blanks) -> None:
        self._signature, self._blanks = signature, blanks
        is_cut = bool(signature.stops) and not kernel.takes_stops
        self._run = _in_pieces(kernel, signature) if is_cut else kernel.bind(signature)

    def seconds(self, calls: int) -> float:
        """Of one call. The host prepares a token while the GPU computes the one before it.

        So what counts is the longer of two spans: the host's, from building the graph until it
        is handed over, and the GPU's, from the start of that handing over until the results.
        """
        mx = namespace("mlx")
        mx.eval(present(self._blanks.inputs), self._blanks.cotangents)
        may_hand_over = not mlx_probe().may_be_tracing()  # a transformation must wait for it
        start = perf_counter()
        outputs = self._build(calls)
        built = perf_counter()
        if may_hand_over:
            mx.async_eval(outputs)
        handed_over = perf_counter()
        mx.eval(outputs)
        return max(handed_over - start, perf_counter() - built) / calls

    def _build(self, calls: int) -> list[Array]:
        """A forward call waits for the one before, as in a model. A GPU would else overlap them."""
        signature, (inputs, cotangents) = self._signature, self._blanks
        if cotangents:
            return [x for _ in range(calls) for x in self._run(inputs, cotangents)]
        op, specs, outputs = signature.op, signature.results, []
        names = dict(zip(op.states, range(len(specs) - len(op.states), len(specs)), strict=True))
        if specs[0] == signature.specs[0] and op.typical is None:
            names[inputs._fields[0]] = 0
        for _ in range(calls):
            results = self._run(inputs)
            outputs += [results[0], *results[len(specs) :]]
            inputs = op.replace(inputs, {name: results[i] for name, i in names.items()})
            if op.typical is not None:  # a result is no typical input
                (again,) = namespace("mlx").depends([inputs[0]], [results[0]])
                inputs = op.replace(inputs, {inputs._fields[0]: again})
        return outputs + present(inputs)


def _in_pieces(kernel: AnyKernel, signature: AnySignature) -> Run[Any]:
    @functools.cache
    def bound(specs: Any) -> Run[Any]:
        return kernel.bind(dataclasses.replace(signature, specs=specs, stops=()))

    def run_piece(inputs: Any) -> Results:
        return bound(signature.op.specs_of(inputs))(inputs)

    return lambda inputs, cotangents=(): states_at.run(
        signature, inputs, signature.stops, run_piece
    )
