"""Gradients around a kernel that knows only the bare recurrence, and the sequential such kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx

from mlxkernels.algorithms import mamba
from mlxkernels.algorithms.mamba import Inputs, Signature
from mlxkernels.algorithms.sequence import masked
from mlxkernels.core.arrays import Array, float32
from mlxkernels.core.kernel import Run
from mlxkernels.core.op import Results, Role
from mlxkernels.metal.mamba import launches
from mlxkernels.metal.mlx_launch import Gpu


class Bare(NamedTuple):
    """The gradients of a call whose x is dt * x, and whose dt sets only the decay."""

    x: Array
    dt: Array
    A: Array
    B: Array
    C: Array
    state: Array


# Takes that call in float32 and masked, and the gradients of its two results.
BareKernel: TypeAlias = Callable[[Inputs[Array], Array, Array], Bare]


def bind_backward(
    bind_forward: Callable[[Gpu, Signature], Run[Inputs[Array]]],
    bind_bare: Callable[[Gpu, Signature], BareKernel],
    gpu: Gpu,
    signature: Signature,
) -> Run[Inputs[Array]]:
    """The whole backward pass: MLX differentiates the steps on either side of the bare kernel."""
    op, specs, options = signature.op, signature.specs, signature.options
    names = list(op.given(specs, Role.TOKENS, Role.PARAMETER))
    wide = specs._replace(**{name: float32(*getattr(specs, name).shape) for name in names})
    ungated = dataclasses.replace(signature, specs=wide._replace(D=None, z=None))
    # Only the gate's gradient needs the outputs.
    forward = None if specs.z is None else bind_forward(gpu, ungated)
    kernel = bind_bare(
        gpu, dataclasses.replace(ungated, specs=ungated.specs._replace(dt_bias=None))
    )

    def prologue(inputs: Inputs[Array]) -> tuple[Array, Array]:
        dt = mamba.time_step(mx, inputs, options)
        return mamba.drive(mx, inputs, dt), dt

    def run(given: Inputs[Array], cotangents: Results = ()) -> Results:
        inputs = op.map(given, lambda x: x.astype(mx.float32), Role.TOKENS, Role.PARAMETER)
        dy, d_last = masked(mx, cotangents[0], inputs.mask), cotangents[1]
        y = inputs.x if forward is None else forward(inputs)[0]
        outer = _pull_back(lambda at: mamba.output(mx, at, y), inputs, "x D z", dy)
        g = mamba.output(mx, inputs._replace(D=None), dy)

        u, dt = prologue(inputs)
        B, C = (x if x.ndim == 2 else masked(mx, x, inputs.mask) for x in (inputs.B, inputs.C))
        bare = kernel(inputs._replace(x=u, dt=dt, B=B, C=C), g, d_last)
        inner = _pull_back(prologue, inputs, "x dt dt_bias", bare.x, bare.dt)
        totals = bare._asdict() | outer | inner | {"x": inner["x"] + outer["x"]}
        return *(totals[name].astype(getattr(given, name).dtype) for name in names), bare.state

    return run


def _pull_back(
    function: Callable[[Inputs[Array]], Any], at: Inputs[Array], names: str, *signals: Any
) -> dict[str, Any]:
    """The gradients of those of the named inputs that were given."""
    primals = {name: x for name in names.split() if (x := getattr(at, name)) is not None}

    def of_primals(*values: Array) -> Any:
        return function(at._replace(**dict(zip(primals, values, strict=True))))

    gradients = mx.vjp(of_primals, list(primals.values()), list(signals))[1]
    return dict(zip(primals, gradients, strict=True))


def sequential(gpu: Gpu, signature: Signature) -> BareKernel:
    """The bare gradients of a selective scan."""
    forwards, backwards = (
        gpu.bind(signature, launches.sweep(signature.specs, reverse)) for reverse in (False, True)
    )
    others = gpu.bind(signature, launches.gradients(signature.specs))

    def run(inputs: Inputs[Array], g: Array, d_last: Array) -> Bare:
        states, _ = forwards(inputs, signal=inputs.x)
        d_states, d_first = backwards(inputs, signal=g, state=d_last)
        du, d_dt, *shares = others(inputs, g=g, states=states, d_states=d_states)
        dA, dB, dC = map(mamba.sum_parts, shares, (inputs.A, inputs.B, inputs.C))
        return Bare(du, d_dt, dA, dB, dC, d_first)

    return run
