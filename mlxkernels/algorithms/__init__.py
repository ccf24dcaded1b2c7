"""A file for each op, with its declaration, array form, float64 reference and example inputs.

An array form is written once, for `jax.numpy` and `mlx.core` alike. The other files here hold what
several ops share.
"""

from mlxkernels.algorithms import (
    attention,
    causal_conv1d,
    gated_delta,
    kv_quantize,
    layers,
    linear,
    rowwise,
    selective_scan,
    ssd,
)
from mlxkernels.core.op import AnyOp

OPS: list[AnyOp] = [
    module.OP
    for module in (gated_delta, selective_scan, ssd, causal_conv1d, attention, kv_quantize, linear)
]
OPS += [*layers.OPS, *rowwise.OPS]
