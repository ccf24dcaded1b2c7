"""The table of the "mlx" back end: MLX's own fused kernels, and the array form of any op."""

import functools
from collections.abc import Sequence
from typing import Any

from mlxkernels.core import hardware
from mlxkernels.core.engine import Engine
from mlxkernels.core.kernel import AnyKernel, AnySignature, Backend, Direction, Kernel, Run
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.mlx_ops import cache_attention, fused_attention, gated_delta, products
from mlxkernels.mlx_ops.engine import ENGINE, TRANSFORMABLE


def _bind_array_form(engine: Engine, signature: AnySignature) -> Run[Any]:
    op, options = signature.op, signature.options
    engine = engine._replace(cheap_loops=hardware.mlx_platform() == "cpu")

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        return op.array_form(engine, op, inputs, options, cotangents)

    return run


@functools.cache
def _array_form(op: AnyOp, direction: Direction) -> Sequence[AnyKernel]:
    bind = functools.partial(_bind_array_form, ENGINE)
    return [Kernel(op=op, variant="ops", direction=direction, summary="plain MLX ops", bind=bind)]


BACKEND = Backend(
    name="mlx",
    takes=["mlx"],
    table=[fused_attention.KERNEL, *products.KERNELS],
    beside_metal=[cache_attention.KERNEL, *gated_delta.KERNELS],
    for_any_op=_array_form,
    transformable=functools.partial(_bind_array_form, TRANSFORMABLE),
)
