"""The rows of the Mamba-2 layer, and of Mamba's two halves."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import AnyKernel, AnySignature, Run
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.launch import MAX_COUNT, Launch
from mlxkernels.metal.layers import launches, mamba_launches
from mlxkernels.metal.layers import rows as layer_rows
from mlxkernels.ops.common import mamba
from mlxkernels.ops.layers import mamba2, mamba_convolution, mamba_scan
from mlxkernels.ops.ssd import declaration as ssd

_MOST_KEPT_BY_STEP = 32  # elements of the state in a lane
_MOST_KEPT_BY_SCAN = 16  # it keeps as many rates and weights


def _supports_mamba2(signature: mamba2.Signature) -> str | None:
    specs, options = signature.specs, signature.options
    (_, P, _, N), norm = mamba2.sizes_of(specs, options), mamba_launches.norm_size(specs, options)
    if norm > launches.MOST_NORM_SIZE:
        return f"the fused norm takes up to {launches.MOST_NORM_SIZE} channels, not {norm}"
    return layer_rows.refusal(signature, [P, N, norm], [specs.convolution])


def _supports_mamba2_step(signature: mamba2.Signature) -> str | None:
    if reason := _supports_mamba2(signature):
        return reason
    _, P, _, N = mamba2.sizes_of(signature.specs, signature.options)
    lanes = launches.lanes_for(N)
    groups = launches.groups_for(P, lanes)
    shared = 2 * N + groups * 32 // lanes
    return layer_rows.step_refusal(groups, N // lanes, _MOST_KEPT_BY_STEP, shared)


def _mamba2_step(gpu: Gpu, signature: mamba2.Signature) -> Run[mamba2.Inputs[Array]]:
    step = gpu.bind(signature, mamba_launches.mamba2_step(signature.specs, signature.options))
    norm = gpu.bind(signature, mamba_launches.after_ssd(signature.specs, signature.options))

    def run(inputs: mamba2.Inputs[Array], cotangents: Results = ()) -> Results:
        y, window, state = step(inputs)
        return norm(inputs, x=y)[0], window, state

    return run


def _mamba2_staged(gpu: Gpu, signature: mamba2.Signature) -> Run[mamba2.Inputs[Array]]:
    specs, options, stops = signature.specs, signature.options, signature.stops
    before = gpu.bind(signature, mamba_launches.before_ssd(specs, options, stops))
    after = gpu.bind(signature, mamba_launches.after_ssd(specs, options))

    def run(inputs: mamba2.Inputs[Array], cotangents: Results = ()) -> Results:
        x, dt, B, C, A, window, earlier_window = before(inputs)
        rest = inputs.D, None, inputs.dt_bias, inputs.state, inputs.mask
        given = mamba.Inputs(x, dt, A, B, C, *rest)
        y, state, *earlier_state = signature.run_part(ssd.OP, given, options.of_ssd, stops)
        earlier = [earlier_window, *earlier_state] if stops else []
        return *after(inputs, x=y), window, state, *earlier

    return run


def _supports_convolution(signature: mamba_convolution.Signature) -> str | None:
    block = signature.specs.weight.shape[0] // (signature.options.heads or 1)
    return layer_rows.refusal(signature, [block], [signature.specs.convolution])


def _supports_scan(signature: mamba_scan.Signature) -> str | None:
    specs, N = signature.specs, signature.options.N
    if reason := layer_rows.refusal(signature, [N]):
        return reason
    if N // launches.lanes_for(N) > _MOST_KEPT_BY_SCAN or specs.x.shape[2] * N > MAX_COUNT:
        return "the state does not fit the fused scan"
    if (specs.B_weight is None) != (specs.C_weight is None):
        return "the fused scan takes weights for both norms or for neither"
    if signature.options.heads and specs.x.shape[1] > launches.STEP_TOKENS:
        return "SSD takes many tokens in chunks"
    return None


def _half_step(plan: Callable[..., Launch], gpu: Gpu, signature: AnySignature) -> Run[Any]:
    return gpu.bind(signature, launches.without_stops(plan(signature.specs, signature.options, ())))


def _half(plan: Callable[..., Launch], gpu: Gpu, signature: AnySignature) -> Run[Any]:
    launch = gpu.bind(signature, plan(signature.specs, signature.options, signature.stops))
    count = 3 if signature.stops else 2
    return lambda inputs, cotangents=(): launch(inputs)[:count]


def _is_long(signature: AnySignature) -> bool:
    return signature.mean_length > launches.STEP_TOKENS


def rows(gpu: Gpu) -> list[AnyKernel]:
    """In the order of stepping down. A half's step is its long kernel, less the stops."""
    step = layer_rows.step_row(mamba2.OP, _supports_mamba2_step)
    staged = layer_rows.long_row(mamba2.OP, "staged", "fused kernels around the scan")
    found = [
        step(bind=partial(_mamba2_step, gpu)),
        staged(supports=_supports_mamba2, bind=partial(_mamba2_staged, gpu)),
    ]
    halves: list[tuple[AnyOp, Callable[[AnySignature], str | None], Callable[..., Launch]]] = [
        (mamba_convolution.OP, _supports_convolution, mamba_launches.convolution),
        (mamba_scan.OP, _supports_scan, mamba_launches.scan),
    ]
    for op, supports, plan in halves:
        found.append(layer_rows.step_row(op, supports)(bind=partial(_half_step, plan, gpu)))
        long = layer_rows.long_row(op, "fused", "the fused kernel")
        found.append(long(supports=supports, bind=partial(_half, plan, gpu), is_raced=_is_long))
    return found
