"""The launch plan of the kernel that rotates and quantizes new keys and values."""

import math

from mlxkernels.algorithms.kv_quantize import Inputs, Options
from mlxkernels.core.arrays import Spec
from mlxkernels.metal.launch import Launch, Template, fields, optional

_OUTPUTS = [f"{store}_{part}" for store in "kv" for part in ("data", "scales", "biases")]


def rows(specs: Inputs[Spec], options: Options) -> Launch:
    """It always has six outputs. A format of floats writes only the first and the fourth."""
    results, (bits, fp8) = options.results(specs.k.shape), options.form
    if not bits:
        unused = Spec((1,), "bfloat16")
        results = [results[0], unused, unused] * 2
    buffers = fields("k v") | optional(specs, turns="float32")
    buffers["pairs"] = 0 if specs.turns is None else specs.turns.shape[3]
    buffers["interleaved"] = int(options.interleaved)
    group = options.group if bits else 8
    template: Template = {"D": specs.k.shape[3], "Bits": bits, "Fp8": fp8, "Group": group}
    outputs, grid = dict(zip(_OUTPUTS, results, strict=True)), (math.prod(specs.k.shape[:3]), 1)
    return Launch("kv_quantize/rows", buffers, outputs, template, grid)
