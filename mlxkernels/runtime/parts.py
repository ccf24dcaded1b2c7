"""The row that runs an op as the ops that it is made of. Each of those finds its own kernel."""

import functools
from collections.abc import Hashable
from typing import Any

from mlxkernels.core.arrays import Array, cast, namespace
from mlxkernels.core.kernel import AnyKernel, AnySignature, Direction, Kernel, Run
from mlxkernels.core.op import IN_PARTS, AnyOp, Results
from mlxkernels.ops.common.sequence import first_state


@functools.cache
def row(op: AnyOp, direction: Direction) -> AnyKernel:
    return Kernel(
        op=op,
        variant=IN_PARTS,
        direction=direction,
        summary="its ops, one by one",
        supports=lambda signature: None if signature.kind == "mlx" else "the arrays are not MLX's",
        bind=_forward if direction == "forward" else _backward,
        has_own_rules=True,
        takes_stops=True,
        is_raced=lambda signature: False,
    )


def _forward(signature: AnySignature) -> Run[Any]:
    op, options, run_part = signature.op, signature.options, signature.run_part
    mx, parts = namespace("mlx"), op.parts
    assert parts is not None

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        return parts(mx, run_part, inputs, options)

    def run_with_stops(inputs: Any, cotangents: Results = ()) -> Results:
        stacks: list[Array] = []

        def stopping(part: AnyOp, given: Any, settings: Hashable, stops: object = ()) -> Results:
            if not part.states:
                return run_part(part, given, settings)
            results, count = run_part(part, given, settings, signature.stops), len(part.states)
            stacks.extend(results[-count:])
            return results[:-count]

        results = parts(mx, stopping, inputs, options)
        return *results, *stacks

    return run_with_stops if signature.stops else run


def _backward(signature: AnySignature) -> Run[Any]:
    """Runs the parts again, and lets MLX differentiate through them."""
    op, mx = signature.op, namespace("mlx")
    assert op.parts is not None
    parts = functools.partial(op.parts, mx, signature.run_part)
    specs = dict(zip(op.states, signature.results[-len(op.states) :], strict=True))

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        for name, (shape, dtype) in specs.items():
            state = cast(mx, first_state(mx, getattr(inputs, name), shape), dtype)
            inputs = op.replace(inputs, {name: state})
        return mx.vjp(*op.flattened(parts, inputs, signature.options), list(cotangents))[1]

    return run
