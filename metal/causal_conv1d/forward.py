"""Launches the forward kernel."""

from typing import Any

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.causal_conv1d import Inputs
from mlxkernels.metal import sequence
from mlxkernels.metal.kernel import Compiler, launch, or_placeholder

VARIANTS = ("spans",)

_SPAN = 32  # kSpan in common.h
_MAX_TAPS = 32  # they and the window live in registers


def refusal(variant: str, call: Call) -> str | None:
    C, K = call.inputs.weight.shape
    if not 2 <= K <= _MAX_TAPS:
        return f"the Metal kernels take 2 to {_MAX_TAPS} taps, not {K}"
    if max(C, call.inputs.x.shape[1], grid(call.inputs)[1]) > sequence.MAX_COUNT:
        return f"the Metal kernels take T, C and B * T / 32 + sequences up to {sequence.MAX_COUNT}"
    return None


def grid(inputs: Inputs) -> tuple[int, int]:
    return -(-inputs.x.shape[2] // 32), sequence.slots(inputs, _SPAN)


def buffers(call: Call) -> dict[str, Any]:
    x, weight, bias, state = call.inputs[:4]
    optional = {"bias": or_placeholder(bias, mx.float32), "state": or_placeholder(state, x.dtype)}
    located = sequence.located(call.inputs, bias is not None, call.options.silu)
    return located | {"x": x, "weight": weight} | optional


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    inputs = call.inputs
    results = dict(zip(("y", "new_state"), inputs.results, strict=True))
    template = {"Element": inputs.x.dtype, "K": inputs.weight.shape[1]}
    file = "causal_conv1d/convolve"
    return tuple(launch(compiler, file, buffers(call), results, template, grid(inputs)))
