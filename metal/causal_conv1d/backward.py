"""Launches the two backward kernels."""

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.causal_conv1d import parameter_gradients
from mlxkernels.metal import sequence
from mlxkernels.metal.causal_conv1d import forward
from mlxkernels.metal.kernel import Compiler, floats, launch

VARIANTS = forward.VARIANTS

refusal = forward.refusal


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    inputs, (dy, d_last) = call.inputs, call.cotangents
    (C, K), grid = inputs.weight.shape, forward.grid(inputs)
    g, d_taps = launch(
        compiler,
        "causal_conv1d/taps",
        forward.buffers(call) | {"dy": dy},
        floats(g=dy.shape, d_taps=(grid[1], K + 1, C)),
        {"K": K},
        grid,
    )
    dx, d_first = launch(
        compiler,
        "causal_conv1d/inputs",
        sequence.located(inputs) | {"g": g, "weight": inputs.weight, "d_last": d_last},
        dict(zip(("dx", "d_first"), inputs.results, strict=True)),
        {"Element": inputs.x.dtype, "K": K},
        grid,
    )
    return dx, *parameter_gradients(inputs, d_taps), d_first
