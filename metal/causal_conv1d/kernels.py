"""The causal convolution's rows: which call its kernels take, and the launches that they make."""

from functools import partial

from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import DIRECTIONS, AnyKernel, Kernel, Run
from mlxkernels.core.op import Results
from mlxkernels.metal.causal_conv1d import launches
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.launch import MAX_COUNT
from mlxkernels.metal.sequence import too_wide
from mlxkernels.metal.trials import recurrent_trial
from mlxkernels.ops.causal_conv1d.declaration import OP, Inputs, Signature
from mlxkernels.ops.causal_conv1d.reference import parameter_gradients

_MAX_TAPS = 32  # they and the window live in registers


def _supports(signature: Signature) -> str | None:
    specs = signature.specs
    C, K = specs.weight.shape
    if not 2 <= K <= _MAX_TAPS:
        return f"the Metal kernels take 2 to {_MAX_TAPS} taps, not {K}"
    if max(specs.x.shape[1], launches.grid(specs)[1]) > MAX_COUNT:
        return f"the Metal kernels take T and B * T / 32 + sequences up to {MAX_COUNT}"
    return too_wide("C", C)


def _forward(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    return gpu.bind(signature, launches.convolve(signature.specs, signature.options))


def _backward(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    for_taps = gpu.bind(signature, launches.taps(signature.specs, signature.options))
    for_inputs = gpu.bind(signature, launches.inputs(signature.specs))

    def run(inputs: Inputs[Array], cotangents: Results = ()) -> Results:
        dy, d_last = cotangents
        g, d_taps = for_taps(inputs, dy=dy)
        dx, d_first = for_inputs(inputs, g=g, d_last=d_last)
        return dx, *parameter_gradients(inputs, d_taps), d_first

    return run


def rows(gpu: Gpu) -> list[AnyKernel]:
    return [
        Kernel(
            op=OP,
            variant="spans",
            direction=direction,
            summary="the Metal kernel",
            supports=_supports,
            bind=partial(bind, gpu),
            trial=lambda signature: recurrent_trial(signature, signature.options),
        )
        for direction, bind in zip(DIRECTIONS, (_forward, _backward), strict=True)
    ]
