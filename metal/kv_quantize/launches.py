"""The launch plan of the kernel that rotates and quantizes new keys and values."""

import math

from mlxkernels.core.arrays import Spec
from mlxkernels.metal.launch import SIMD_WIDTH, Field, Launch, Template, fields, optional
from mlxkernels.ops.kv_quantize.declaration import Inputs, Options

_CHANNELS_OF_A_LANE = 8
_OUTPUTS = [f"{store}_{part}" for store in "kv" for part in ("data", "scales", "biases")]


def rows(specs: Inputs[Spec], options: Options) -> Launch:
    """It always has six outputs. A format of floats writes only the first and the fourth.

    Without values, the last three stay unwritten.
    """
    results, (bits, fp8) = options.results(specs.k.shape), options.form
    unused = Spec((1,), "bfloat16")
    if not bits:
        results = [results[0], unused, unused] * 2
    if specs.v is None:
        results[3:] = [unused] * 3
    B, T, Hk, D = specs.k.shape
    lanes = 1 << (math.ceil(D / _CHANNELS_OF_A_LANE) - 1).bit_length()  # that share a row
    buffers = fields("k") | {"v": Field("k" if specs.v is None else "v")}
    buffers |= optional(specs, turns="float32", centres="float32")
    buffers |= {"rows": B * T * Hk, "kv_heads": Hk, "tokens": T}
    template: Template = {
        "D": D,
        "Lanes": lanes,
        "Bits": bits,
        "Fp8": fp8,
        "Group": options.group if bits or options.mixed else _CHANNELS_OF_A_LANE,
        "Pairs": 0 if specs.turns is None else specs.turns.shape[3],
        "Interleaved": options.interleaved,
        "Centred": specs.centres is not None,
        "Mixed": options.mixed,
        "HasValues": specs.v is not None,
    }
    outputs = dict(zip(_OUTPUTS, results, strict=True))
    grid = math.ceil(B * T * Hk * lanes / SIMD_WIDTH), 1
    return Launch("kv_quantize/rows", buffers, outputs, template, grid)
