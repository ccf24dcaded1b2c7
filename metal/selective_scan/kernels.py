"""The selective scan's rows. It has one forward kernel and one backward pass."""

from mlxkernels.core.kernel import AnyKernel
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.mamba import gradients
from mlxkernels.metal.mamba import kernels as mamba
from mlxkernels.ops.selective_scan.declaration import OP


def rows(gpu: Gpu) -> list[AnyKernel]:
    return mamba.sequential_rows(OP, gpu, gradients.sequential)
