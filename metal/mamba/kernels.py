"""What the rows of the selective scan and of SSD share: their limits, and the sequential kernel."""

import math
from collections.abc import Callable
from functools import partial

from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import AnyKernel, Kernel, Run, Trial
from mlxkernels.core.op import AnyOp
from mlxkernels.metal import sequence
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.launch import MAX_COUNT
from mlxkernels.metal.mamba import gradients, launches
from mlxkernels.metal.stops import bind_scan
from mlxkernels.metal.trials import recurrent_trial
from mlxkernels.ops.common.mamba import Inputs, Options, Signature

_MAX_STATES = 256


def supports(signature: Signature) -> str | None:
    specs = signature.specs
    (B, T, H, *head), (_, *row) = specs.x.shape, specs.results[1].shape
    if signature.options.is_complex:
        return "the Metal kernels take no complex A"
    if row[-1] > _MAX_STATES:
        return f"the Metal kernels take N up to {_MAX_STATES}, not {row[-1]}"
    heads = H if head else 1
    if max(B * T, math.prod(row), heads * sequence.slots(specs, 8)) > MAX_COUNT:
        return (
            "the Metal kernels take B * T, a sequence's state and H * (B * T / 8 + sequences) up "
            f"to {MAX_COUNT}"
        )
    widest = max(H * math.prod(head), max(heads, *specs.groups) * row[-1])
    return sequence.too_wide("a token's channels, and N times its heads or groups,", widest)


def trial(signature: Signature) -> Trial:
    return recurrent_trial(signature, Options(signature.options.dt_softplus))


def _sequential(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    return bind_scan(gpu, signature, launches.sequential(signature.specs, signature.options))


def sequential_rows(
    op: AnyOp, gpu: Gpu, bind_bare: Callable[[Gpu, Signature], gradients.BareKernel]
) -> list[AnyKernel]:
    """The forward row and the backward one."""
    row: partial[AnyKernel] = partial(
        Kernel,
        op=op,
        variant="sequential",
        summary="the sequential kernel",
        supports=supports,
        trial=trial,
    )
    backward = partial(gradients.bind_backward, _sequential, bind_bare, gpu)
    return [
        row(bind=partial(_sequential, gpu), takes_stops=True),
        row(direction="backward", bind=backward),
    ]
