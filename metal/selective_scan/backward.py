"""The selective scan has one backward pass."""

from functools import partial

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels.metal.kernel import Compiler
from mlxkernels.metal.mamba import backward, forward

VARIANTS = ("sequential",)

refusal = forward.refusal


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    kernels = partial(forward.sequential, compiler), partial(backward.sequential, compiler)
    return backward.around_kernel(call, *kernels)
