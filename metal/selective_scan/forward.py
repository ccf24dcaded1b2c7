"""The selective scan has one forward kernel."""

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels.metal.kernel import Compiler
from mlxkernels.metal.mamba import forward

VARIANTS = ("sequential",)

refusal = forward.refusal


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    return forward.sequential(compiler, call.inputs, call.options)
