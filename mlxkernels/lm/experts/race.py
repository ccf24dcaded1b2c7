"""Races our block of experts against the library's own, on the weights that the block has.

A race of the ops alone would need blank copies of all the experts.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from mlxkernels.core.arrays import Array, namespace, spec_of
from mlxkernels.core.kernel import STOCK, AnyKernel, AnySignature, Kernel, Run, Signature
from mlxkernels.core.op import Results, Role
from mlxkernels.ops.experts import chosen
from mlxkernels.runtime import autotune
from mlxkernels.runtime.plans import Plan

_SAMPLES = 16  # inputs that take turns, so that the chosen experts do not stay in a cache

Way: TypeAlias = Callable[[Array], Array]


def stock_is_faster(ours: Way, stock: Way, x: Array, plans: Sequence[Plan], kind: object) -> bool:
    """Blocks of one `kind` share a race, if their `plans` have the same options and weights."""
    facts = [(plan.signature.options, _shapes_of_weights(plan.signature)) for plan in plans]
    tokens = chosen.OP.record(**dict.fromkeys(chosen.OP.inputs) | {"x": spec_of(x)})
    signature: AnySignature = Signature(chosen.OP, tokens, (kind, facts), "mlx", "metal")
    rows = [_row("ours", ours), _row(STOCK, stock)]
    return autotune.winner(rows, signature, lambda row: True) is rows[1]


def _shapes_of_weights(signature: AnySignature) -> object:
    return signature.op.given(signature.specs, Role.PARAMETER)


def _row(variant: str, way: Way) -> AnyKernel:
    def bind(signature: AnySignature) -> Run[Any]:
        mx, (shape, dtype) = namespace("mlx"), signature.specs.x
        noise = mx.random.normal((_SAMPLES, *shape), getattr(mx, dtype), key=mx.random.key(0))
        samples = list(noise)
        mx.eval(samples)
        turns = itertools.cycle(samples)

        def run(inputs: chosen.Inputs[Array], cotangents: Results = ()) -> Results:
            # Selecting makes this call wait for the last one's result, as in a model.
            return [way(mx.where(True, next(turns), inputs.x))]

        return run

    return Kernel(op=chosen.OP, variant=variant, summary=variant, bind=bind)
