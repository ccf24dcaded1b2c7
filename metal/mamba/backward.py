"""Gradients around a kernel that knows only the bare recurrence, and the sequential such kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math import mamba
from mlxkernels._math.inputs import operands, sequences
from mlxkernels._math.mamba import Inputs, Options
from mlxkernels._math.sequence import masked
from mlxkernels.metal import sequence
from mlxkernels.metal.kernel import Compiler, floats, launch, or_placeholder

_SEGMENT, _SPAN = 32, 16  # as in backward.h


class Bare(NamedTuple):
    """The gradients of a call whose x is dt * x, and whose dt sets only the decay."""

    x: Array
    dt: Array
    A: Array
    B: Array
    C: Array
    state: Array


def around_kernel(
    call: Call,
    forward: Callable[[Inputs, Options], Sequence[Array]],
    kernel: Callable[[Inputs, Array, Array], Bare],
) -> tuple[Array, ...]:
    """`kernel` takes that call in float32 and masked, and the gradients of its two results."""
    given, options, (dy, d_last) = operands(call.inputs), call.options, call.cotangents
    inputs = call.inputs._replace(**{name: x.astype(mx.float32) for name, x in given.items()})

    def pull_back(
        function: Callable[[Inputs], Any], at: Inputs, names: str, *signals: Array
    ) -> Any:
        primals = {name: getattr(at, name) for name in names.split() if name in given}
        gradients = mx.vjp(
            lambda *values: function(at._replace(**dict(zip(primals, values, strict=True)))),
            list(primals.values()),
            list(signals),
        )[1]
        return dict(zip(primals, gradients, strict=True))

    def prologue(inputs: Inputs) -> tuple[Array, Array]:
        dt = mamba.time_step(mx, inputs, options)
        return mamba.drive(mx, inputs, dt), dt

    # Only the gate's gradient needs the outputs.
    y = inputs.x if inputs.z is None else forward(inputs._replace(D=None, z=None), options)[0]
    dy = masked(mx, dy, inputs.mask)
    outer = pull_back(lambda at: mamba.output(mx, at, y), inputs, "x D z", dy)
    g = mamba.output(mx, inputs._replace(D=None), dy)

    u, dt = prologue(inputs)
    B, C = (x if x.ndim == 2 else masked(mx, x, inputs.mask) for x in (inputs.B, inputs.C))
    bare = kernel(inputs._replace(x=u, dt=dt, B=B, C=C, D=None, z=None, dt_bias=None), g, d_last)
    inner = pull_back(prologue, inputs, "x dt dt_bias", bare.x, bare.dt)
    totals = bare._asdict() | outer | inner | {"x": inner["x"] + outer["x"]}
    return *(totals[name].astype(x.dtype) for name, x in given.items()), bare.state


def sequential(compiler: Compiler, inputs: Inputs, g: Array, d_last: Array) -> Bare:
    """Of a selective scan."""
    (rows, T, D), N = inputs.x.shape, inputs.A.shape[1]
    common = sequence.located(inputs) | {"dt": inputs.dt, "A": inputs.A}

    def sweep(signal: Array, projection: Array, groups: int, state: Array, reverse: bool) -> Any:
        buffers = {"signal": signal, "projection": projection, "groups": groups, "state": state}
        outputs = floats(kept=(sequence.slots(inputs, _SEGMENT), N, D), last=d_last.shape)
        grid = -(-D * N // 32), sequences(inputs)
        return launch(
            compiler, "mamba/sweep", common | buffers, outputs, {"Reverse": reverse}, grid
        )

    B_groups, C_groups = inputs.groups
    states, _ = sweep(inputs.x, inputs.B, B_groups, or_placeholder(inputs.state, mx.float32), False)
    d_states, d_first = sweep(g, inputs.C, C_groups, d_last, True)

    unit, spans = D // math.lcm(max(B_groups, 1), max(C_groups, 1)), sequence.slots(inputs, _SPAN)
    slabs, by_span = D // unit * -(-unit // 32), (spans, D, N)
    dB, dC = ((rows, T, slabs, N) if groups else by_span for groups in inputs.groups)
    buffers = {"u": inputs.x, "g": g, "B": inputs.B, "C": inputs.C}
    buffers |= {"states": states, "d_states": d_states}
    buffers |= {"B_groups": B_groups, "C_groups": C_groups, "unit": unit}
    outputs = floats(du=g.shape, d_dt=g.shape, dA=by_span, dB=dB, dC=dC)
    du, d_dt, *shares = launch(
        compiler, "mamba/gradients", common | buffers, outputs, {}, (slabs, spans)
    )
    dA, dB, dC = map(mamba.sum_parts, shares, inputs[2:5])
    return Bare(du, d_dt, dA, dB, dC, d_first)
