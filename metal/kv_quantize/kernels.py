"""The row of the kernel that rotates and quantizes new keys and values."""

import math
from functools import partial

from mlxkernels.core.arrays import Array, Spec, float32
from mlxkernels.core.kernel import AnyKernel, Kernel, Run, Trial
from mlxkernels.metal.gpu import Gpu
from mlxkernels.metal.kv_quantize import launches
from mlxkernels.metal.launch import MAX_COUNT
from mlxkernels.metal.trials import is_small
from mlxkernels.ops.kv_quantize.declaration import OP, Inputs, Signature

_MAX_WIDTH = 256  # eight channels for each lane


def _supports(signature: Signature) -> str | None:
    *rows, D = signature.specs.k.shape
    if D > _MAX_WIDTH or math.prod(rows) > MAX_COUNT:
        return f"the Metal kernel takes heads up to {_MAX_WIDTH}, and B * T * Hk up to {MAX_COUNT}"
    return None


def _bind(gpu: Gpu, signature: Signature) -> Run[Inputs[Array]]:
    launch = gpu.bind(signature, launches.rows(signature.specs, signature.options))
    stop = 3 if signature.specs.v is None else 6
    written = slice(0, stop, 1 if signature.options.form.bits else 3)
    return lambda inputs, cotangents=(): launch(inputs)[written]


def _trial(signature: Signature) -> Trial:
    like, options = signature.specs, signature.options
    B, T = like.k.shape[:2] if any(map(is_small, like)) else (1, 9)
    specs = OP.record._make(x and Spec((B, T, *x.shape[2:]), x.dtype) for x in like)
    specs = specs._replace(centres=like.centres and float32(B, *like.centres.shape[1:]))
    # A value on the edge between two codes may take either.
    return Trial(specs, options, tolerance=5e-2 if options.form.bits else 1e-2)


def rows(gpu: Gpu) -> list[AnyKernel]:
    kernel = Kernel(
        op=OP,
        variant="rows",
        summary="the Metal kernel",
        supports=_supports,
        bind=partial(_bind, gpu),
        trial=_trial,
    )
    return [kernel]
