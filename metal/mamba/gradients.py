"""Gradients around a kernel that knows only the bare recurrence, and the sequential such kernel."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from mlxkernels.core.arrays import Array, Kind, float32, namespace
from mlxkernels.core.gradients import pull_back
from mlxkernels.core.kernel import Run
from mlxkernels.core.op import Results, Role
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.mamba import launches
from mlxkernels.ops.common import mamba
from mlxkernels.ops.common.mamba import Inputs, Signature
from mlxkernels.ops.common.sequence import masked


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
    """The whole backward pass: the library differentiates the steps around the bare kernel."""
    op, specs, options = signature.op, signature.specs, signature.options
    xp, differentiate = namespace(signature.kind), partial(_gradients, signature.kind)
    names = list(op.given(specs, Role.TOKENS, Role.PARAMETER))
    token_names = list(op.given(specs, Role.TOKENS))
    wide = specs._replace(**{name: float32(*getattr(specs, name).shape) for name in names})
    ungated = dataclasses.replace(signature, specs=wide._replace(D=None, z=None))
    # Only the gate's gradient needs the outputs.
    forward = None if specs.z is None else bind_forward(gpu, ungated)
    kernel = bind_bare(
        gpu, dataclasses.replace(ungated, specs=ungated.specs._replace(dt_bias=None))
    )

    def prologue(inputs: Inputs[Array]) -> tuple[Array, Array]:
        dt = mamba.time_step(xp, inputs, options)
        return mamba.drive(xp, inputs, dt), dt

    def run(given: Inputs[Array], cotangents: Results = ()) -> Results:
        inputs = op.map(given, lambda x: x.astype(xp.float32), Role.TOKENS, Role.PARAMETER)
        dy, d_last = masked(xp, cotangents[0], inputs.mask), cotangents[1]
        y = inputs.x if forward is None else forward(inputs)[0]
        outer = differentiate(lambda at: [mamba.output(xp, at, y)], inputs, "x D z", dy)
        g = mamba.output(xp, inputs._replace(D=None), dy)

        u, dt = prologue(inputs)
        B, C = (x if x.ndim == 2 else masked(xp, x, inputs.mask) for x in (inputs.B, inputs.C))
        bare = kernel(inputs._replace(x=u, dt=dt, B=B, C=C), g, d_last)
        inner = differentiate(prologue, inputs, "x dt dt_bias", bare.x, bare.dt)
        totals = bare._asdict() | outer | inner | {"x": inner["x"] + outer["x"]}
        # A NaN in the state or in its gradient must not reach a masked token.
        totals |= {name: masked(xp, totals[name], inputs.mask) for name in token_names}
        return *(totals[name].astype(getattr(given, name).dtype) for name in names), bare.state

    return run


def _gradients(
    kind: Kind,
    function: Callable[[Inputs[Array]], Results],
    at: Inputs[Array],
    names: str,
    *signals: Any,
) -> dict[str, Any]:
    """The gradients of those of the named inputs that were given."""
    primals = {name: x for name in names.split() if (x := getattr(at, name)) is not None}

    def of_primals(*values: Array) -> Results:
        return function(at._replace(**dict(zip(primals, values, strict=True))))

    gradients = pull_back(kind, of_primals, list(primals.values()), signals)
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
