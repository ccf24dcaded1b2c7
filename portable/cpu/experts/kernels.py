"""The schema of the router's C++ kernel, and how a call fills it."""

from pathlib import Path
from typing import Any

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import Run
from mlxkernels.ops.experts import router
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.native import Native, bind_call
from mlxkernels.portable.cpu.schema import Schema, integers, reals, tensors

_WORK = 64  # scoring and ranking an expert cost about so many multiply-adds

ROUTER = Schema(
    "router",
    Path(__file__).parent / "router.cpp",
    [
        *integers("B T E top_k scoring normalises last_wins groups kept_groups threads"),
        *reals("scale"),
        *tensors("x bias indices weights"),
    ],
)


def _bind(binding: Binding, signature: router.Signature) -> Run[router.Inputs[Array]]:
    x, options = signature.specs.x, signature.options
    scalars = dict(zip("BTE", x.shape, strict=True)) | options._asdict()
    scalars |= {"scoring": router.SCORINGS.index(options.scoring), "threads": environment.threads()}
    del scalars["dtype"]  # the kernel reads it from its result
    results = dict(zip(("indices", "weights"), signature.results, strict=True))
    return bind_call(
        binding, ROUTER, signature, scalars=scalars, results=results, work=_WORK * x.size
    )


KERNELS: list[Native[Any, Any, Any]] = [Native(op=router.OP, schemas=[ROUTER], bind=_bind)]
