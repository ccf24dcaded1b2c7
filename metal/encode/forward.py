"""Launches the kernel that rotates and quantizes new keys and values."""

import math

import mlx.core as mx

from mlxkernels._arrays import Array, Spec
from mlxkernels._call import Call
from mlxkernels.metal.kernel import Compiler, launch, or_placeholder
from mlxkernels.metal.sequence import MAX_COUNT

VARIANTS = ("rows",)

_MAX_WIDTH = 256  # eight channels for each lane
_OUTPUTS = [f"{store}_{part}" for store in "kv" for part in ("data", "scales", "biases")]


def refusal(variant: str, call: Call) -> str | None:
    *rows, D = call.inputs.k.shape
    if D > _MAX_WIDTH or math.prod(rows) > MAX_COUNT:
        return f"the Metal kernel takes heads up to {_MAX_WIDTH}, and B * T * Hk up to {MAX_COUNT}"
    return None


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    (k, v, turns), options = call.inputs, call.options
    specs, (bits, fp8) = options.results(k.shape), options.form
    if not bits:
        specs = [specs[0], *[Spec((1,), "bfloat16")] * 2] * 2
    buffers = {"k": k, "v": v, "turns": or_placeholder(turns, mx.float32)}
    buffers |= {
        "pairs": 0 if turns is None else turns.shape[3],
        "interleaved": int(options.interleaved),
    }
    template = {"D": k.shape[3], "Bits": bits, "Fp8": fp8, "Group": options.group if bits else 8}
    outputs, grid = dict(zip(_OUTPUTS, specs, strict=True)), (math.prod(k.shape[:3]), 1)
    return tuple(
        launch(compiler, "encode/rows", buffers, outputs, template, grid)[:: 1 if bits else 3]
    )
