"""SSD's rows: which call each kernel takes, and the launches that it makes."""

import dataclasses
from functools import partial

from mlxkernels.core.arrays import Array, float32, namespace
from mlxkernels.core.kernel import AnyKernel, Kernel, Run
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.mamba import gradients
from mlxkernels.metal.mamba import kernels as mamba
from mlxkernels.metal.mamba.gradients import Bare, BareKernel
from mlxkernels.metal.ssd import launches
from mlxkernels.metal.stops import bind_scan
from mlxkernels.ops.common.mamba import Inputs, Options, Signature, sum_parts
from mlxkernels.ops.ssd.declaration import OP

_MIN_CHUNKED_TOKENS = 16
_MOST_UNRACED_TOKENS = 8  # chunks cannot win on so few


def _supports_chunks(signature: Signature) -> str | None:
    P, N = signature.specs.x.shape[3], signature.specs.B.shape[3]
    if P % 8 or N % 8:
        return f"the simdgroup kernel needs P and N to be multiples of 8, not {P} and {N}"
    return mamba.supports(signature)


def _too_short_for_chunks(signature: Signature) -> str | None:
    if signature.direction == "forward" and signature.mean_length < _MIN_CHUNKED_TOKENS:
        return f"under {_MIN_CHUNKED_TOKENS} tokens, one launch serves best"
    return None


def _chunked(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    specs, options = signature.specs, signature.options
    prepare = launches.prepare(specs, options, signature.stops)
    return bind_scan(gpu, signature, launches.simdgroup(specs, options), prepare)


def _chunked_gradients(gpu: Gpu, signature: Signature) -> BareKernel:
    specs, bind = signature.specs, partial(gpu.bind, signature)
    prepare, others = bind(launches.prepare(specs, Options())), bind(launches.gradients(specs))
    forwards, backwards = (bind(launches.sweep(specs, reverse)) for reverse in (False, True))

    def run(inputs: Inputs[Array], g: Array, d_last: Array) -> Bare:
        (records,) = prepare(inputs)
        states, _, _ = forwards(inputs, records=records, signal=inputs.x)
        d_states, du, d_first = backwards(inputs, records=records, signal=g, state=d_last)
        dB, dC, d_logs = others(inputs, records=records, g=g, states=states, d_states=d_states)
        d_logs, dB, dC = d_logs.sum(axis=-1), sum_parts(dB, inputs.B), sum_parts(dC, inputs.C)
        return Bare(du, d_logs * inputs.A, (d_logs * inputs.dt).sum(axis=(0, 1)), dB, dC, d_first)

    return run


def _gradients_as_a_scan(gpu: Gpu, signature: Signature) -> BareKernel:
    """SSD is a selective scan over H * P channels, in which a head's channels decay alike."""
    (rows, T, H, P), N = signature.specs.x.shape, signature.specs.B.shape[3]
    channels = float32(rows, T, H * P)
    flat_specs = signature.specs._replace(x=channels, dt=channels, A=float32(H * P, N))
    scan = gradients.sequential(gpu, dataclasses.replace(signature, specs=flat_specs))

    def repeated(x: Array, count: int) -> Array:
        return namespace(signature.kind).broadcast_to(x[..., None], (*x.shape, count))

    def run(inputs: Inputs[Array], g: Array, d_last: Array) -> Bare:
        flat = inputs._replace(
            x=inputs.x.reshape(channels.shape),
            dt=repeated(inputs.dt, P).reshape(channels.shape),
            A=repeated(inputs.A, P * N).reshape(H * P, N),
        )
        bare = scan(flat, g.reshape(channels.shape), d_last)
        d_dt, dA = bare.dt.reshape(g.shape).sum(axis=-1), bare.A.reshape(H, -1).sum(axis=-1)
        d_state = bare.state.reshape(d_last.shape)
        return bare._replace(x=bare.x.reshape(g.shape), dt=d_dt, A=dA, state=d_state)

    return run


def rows(gpu: Gpu) -> list[AnyKernel]:
    """In the order of stepping down."""
    chunked: partial[AnyKernel] = partial(
        Kernel,
        op=OP,
        variant="simdgroup",
        summary="the simdgroup kernel",
        supports=_supports_chunks,
        passed_over=_too_short_for_chunks,
        is_raced=lambda signature: signature.mean_length > _MOST_UNRACED_TOKENS,
        trial=mamba.trial,
    )
    backward = partial(gradients.bind_backward, _chunked, _chunked_gradients, gpu)
    return [
        chunked(bind=partial(_chunked, gpu), takes_stops=True),
        chunked(direction="backward", bind=backward),
        *mamba.sequential_rows(OP, gpu, _gradients_as_a_scan),
    ]
