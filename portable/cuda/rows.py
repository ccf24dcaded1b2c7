"""The CUDA rows of the "jax" back end. The kind of arrays decides through which binding they go."""

import dataclasses
import importlib
from typing import Any

from mlxkernels.core import environment
from mlxkernels.core.errors import warn_once
from mlxkernels.core.kernel import AnyKernel, AnySignature, Run
from mlxkernels.portable.cuda.gpu import CudaGpu
from mlxkernels.portable.cuda.table import table

_LEAST_ARCHITECTURE = 75


def _binding(signature: AnySignature) -> Any:
    """Each imports its own array library."""
    name = "mlx_kernel" if signature.kind == "mlx" else "xla_ffi"
    return importlib.import_module(f"mlxkernels.portable.cuda.bindings.{name}")


def _unavailable(signature: AnySignature) -> str | None:
    if not environment.native_enabled():
        return "MLXKERNELS_NATIVE=0"
    if signature.sharded:
        return "the arrays span several devices"
    binding = _binding(signature)
    if (found := binding.architecture()) < _LEAST_ARCHITECTURE:
        return f"the CUDA kernels need sm_{_LEAST_ARCHITECTURE} or newer, not sm_{found}"
    if reason := binding.build_or_error():
        warn_once(f"The CUDA kernels cannot run, so XLA does, which is slower: {reason}")
    return reason


def _on_a_gpu(row: AnyKernel) -> AnyKernel:
    def supports(signature: AnySignature) -> str | None:
        reason = _unavailable(signature)
        if not reason and row.uses_tf32 and signature.specs[0].dtype == "float32":
            return "tensor cores would drop bits of float32"
        return reason or row.supports(signature)

    def bind(signature: AnySignature) -> Run[Any]:
        if signature.kind == "mlx":
            return row.bind(signature)
        programs = importlib.import_module("mlxkernels.portable.xla.programs")
        return programs.bind_cuda(signature, row, _binding(signature).PLATFORM)

    return dataclasses.replace(
        row,
        platform="cuda",
        summary=row.summary if "CUDA" in row.summary else f"{row.summary}, in CUDA",
        supports=supports,
        bind=bind,
    )


def rows() -> list[AnyKernel]:
    gpu = CudaGpu(lambda signature, launch: _binding(signature).open_launch(launch))
    return [
        _on_a_gpu(row) for row in table(gpu, lambda signature: _binding(signature).architecture())
    ]
