"""The selective scan's rows. It has one forward kernel and one backward pass."""

from functools import partial

from mlxkernels.core.kernel import AnyKernel
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.mamba import gradients
from mlxkernels.metal.mamba import kernels as mamba
from mlxkernels.ops.selective_scan.declaration import OP


def rows(gpu: Gpu) -> list[AnyKernel]:
    row = mamba.sequential_row(OP)
    backward = partial(gradients.bind_backward, mamba.sequential, gradients.sequential, gpu)
    return [
        row(bind=partial(mamba.sequential, gpu), takes_stops=True),
        row(direction="backward", bind=backward),
    ]
