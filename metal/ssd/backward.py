"""Chooses and launches the backward kernels."""

from functools import partial
from typing import Any

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.inputs import sequences
from mlxkernels._math.mamba import Inputs, Options, sum_parts
from mlxkernels.metal import sequence
from mlxkernels.metal.kernel import Compiler, floats, launch, or_placeholder
from mlxkernels.metal.mamba import backward as mamba
from mlxkernels.metal.mamba.backward import Bare
from mlxkernels.metal.mamba.forward import sequential
from mlxkernels.metal.ssd import forward

VARIANTS = forward.VARIANTS

_SEGMENT = 64  # kSegment in chunked.h

refusal = forward.refusal


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    kernels = (forward.chunked, _chunked) if variant == "simdgroup" else (sequential, _as_scan)
    outputs, gradients = kernels
    return mamba.around_kernel(call, partial(outputs, compiler), partial(gradients, compiler))


def _chunked(compiler: Compiler, inputs: Inputs, g: Array, d_last: Array) -> Bare:
    (rows, T, H, P), N = g.shape, inputs.B.shape[3]
    segments = sequence.slots(inputs, _SEGMENT) * H
    common = sequence.located(inputs) | {"B": inputs.B, "C": inputs.C}
    common["records"] = forward.prepare(compiler, inputs, Options())

    def sweep(signal: Array, state: Array, reverse: bool) -> Any:
        return launch(
            compiler,
            "ssd/sweep",
            common | {"signal": signal, "state": state},
            floats(kept=(segments, P, N), du=g.shape if reverse else (1,), last=d_last.shape),
            {"N": N, "Reverse": reverse},
            (P // 8, sequences(inputs) * H),
        )

    states, _, _ = sweep(inputs.x, or_placeholder(inputs.state, mx.float32), reverse=False)
    d_states, du, d_first = sweep(g, d_last, reverse=True)
    dB, dC, d_logs = launch(
        compiler,
        "ssd/gradients",
        common | {"u": inputs.x, "g": g, "states": states, "d_states": d_states},
        floats(dB=(rows, T, H, N), dC=(rows, T, H, N), d_logs=(rows, T, H, N // 8)),
        {},
        (N // 8, segments),
    )
    d_logs, dB, dC = d_logs.sum(axis=-1), sum_parts(dB, inputs.B), sum_parts(dC, inputs.C)
    return Bare(du, d_logs * inputs.A, (d_logs * inputs.dt).sum(axis=(0, 1)), dB, dC, d_first)


def _as_scan(compiler: Compiler, inputs: Inputs, g: Array, d_last: Array) -> Bare:
    """SSD is a selective scan over H * P channels, in which a head's channels decay alike."""
    (H, P), N = g.shape[2:], inputs.B.shape[3]
    flat = inputs._replace(
        x=inputs.x.flatten(2),
        dt=mx.repeat(inputs.dt, P, axis=2),
        A=mx.repeat(inputs.A, P * N).reshape(H * P, N),
    )
    bare = mamba.sequential(compiler, flat, g.flatten(2), d_last)
    d_dt, dA = bare.dt.reshape(g.shape).sum(axis=-1), bare.A.reshape(H, -1).sum(axis=-1)
    return bare._replace(x=bare.x.reshape(g.shape), dt=d_dt, A=dA)
