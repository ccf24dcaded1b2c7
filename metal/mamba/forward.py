"""Launches the sequential forward kernel."""

import math
from typing import Any

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.inputs import sequences
from mlxkernels._math.mamba import Inputs, Options
from mlxkernels.metal import sequence
from mlxkernels.metal.kernel import Compiler, launch, or_placeholder

_MAX_STATES = 256


def refusal(variant: str, call: Call) -> str | None:
    """Why no kernel can take this call, or None."""
    inputs = call.inputs
    (_, T, H, *_), (_, *row) = inputs.x.shape, inputs.results[1].shape
    if call.options.is_complex:
        return "the Metal kernels take no complex A"
    if row[-1] > _MAX_STATES:
        return f"the Metal kernels take N up to {_MAX_STATES}, not {row[-1]}"
    heads = H if inputs.x.ndim == 4 else 1
    if max(T, math.prod(row), heads * sequence.slots(inputs, 8)) > sequence.MAX_COUNT:
        return (
            "the Metal kernels take T, a sequence's state and H * (B * T / 8 + sequences) up to "
            f"{sequence.MAX_COUNT}"
        )
    return None


def located(inputs: Inputs, options: Options) -> dict[str, Any]:
    """What common.h needs."""
    skip, by_head = inputs.D is not None, inputs.D is not None and inputs.D.ndim == 1
    given = inputs.dt_bias is not None, skip, by_head, inputs.z is not None
    return sequence.located(inputs, options.dt_softplus, *given)


def time_steps(inputs: Inputs, options: Options) -> dict[str, Any]:
    buffers = {
        "dt": inputs.dt,
        "A": inputs.A,
        "dt_bias": or_placeholder(inputs.dt_bias, mx.float32),
    }
    return buffers | {"dt_min": options.dt_min, "dt_max": options.dt_max}


def scanned(inputs: Inputs) -> dict[str, Any]:
    """The inputs of a kernel that carries the state and finishes the outputs."""
    optional = {"D": inputs.D, "z": inputs.z, "state": inputs.state}
    buffers = {name: or_placeholder(x, mx.float32) for name, x in optional.items()}
    return buffers | {"x": inputs.x, "B": inputs.B, "C": inputs.C}


def sequential(compiler: Compiler, inputs: Inputs, options: Options) -> tuple[Array, ...]:
    (_, _, H, *head), N = inputs.x.shape, inputs.B.shape[-1]
    lanes, P = 4 if N <= 64 else 8, math.prod(head)
    sizes = dict(zip(("B_groups", "C_groups", "head_size"), (*inputs.groups, P), strict=True))
    results = launch(
        compiler,
        "mamba/sequential",
        located(inputs, options) | time_steps(inputs, options) | scanned(inputs) | sizes,
        dict(zip(("y", "new_state"), inputs.results, strict=True)),
        {"Element": inputs.x.dtype, "N": N, "Lanes": lanes, "PerHead": bool(head)},
        (-(-H * P * lanes // 32), sequences(inputs)),
    )
    return tuple(results)
