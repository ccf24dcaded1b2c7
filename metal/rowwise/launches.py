"""The launch plans of the row-wise kernels."""

import math

import numpy as np

from mlxkernels.core.arrays import Spec
from mlxkernels.metal.launch import (
    SIMD_WIDTH,
    Buffer,
    Field,
    Launch,
    Template,
    fields,
    optional,
    padded,
)
from mlxkernels.metal.layers.launches import MOST_GROUPS
from mlxkernels.ops.rowwise import add_norm, norm_rope, rope, sampling

_MOST_RUNS = 4  # that a thread of the norm holds
_WORD = 2**24  # a float holds any smaller count exactly
MOST_LOGITS = _WORD  # in a row
# The leading bits of a float32 that can be set in a number of each dtype.
_SIGNIFICANT_BITS = {"float32": 32, "float16": 19, "bfloat16": 16}


def _run_width(size: int) -> int:
    """The neighbours that a thread loads at once."""
    return math.gcd(size, 4)


def most_summed_channels(D: int) -> int:
    """The limit for a row whose size is as even as this one."""
    return MOST_GROUPS * SIMD_WIDTH * _MOST_RUNS * _run_width(D)


def sum_and_norm(specs: add_norm.Inputs[Spec], options: add_norm.Options) -> Launch:
    (B, T, D), dtype = specs.x
    groups = min(-(-D // (SIMD_WIDTH * _run_width(D))), MOST_GROUPS)
    template: Template = {
        "Element": dtype,
        "D": D,
        "Width": _run_width(D),
        "Groups": groups,
        "Weighted": specs.weight is not None,
    }
    return Launch(
        "rowwise/add_norm",
        fields("x residual") | optional(specs, weight=dtype) | {"eps": float(options.eps)},
        dict(zip(["total", "normed"], add_norm.results(specs, options), strict=True)),
        template,
        (groups, B * T),
        group=groups,
    )


def rates_of(options: rope.Options) -> Buffer:
    """The table of `rate_of` in heads.h. Without a base it is the op's input `periods`."""
    if options.base is None:
        return Field("periods")
    scale, pairs = options.scale / math.tau, options.dims // 2
    turns = [scale / options.base ** (pair / pairs) % 1 for pair in range(pairs)]
    return padded([word for x in turns for word in divmod(round(x * _WORD**2), _WORD)])


def norm_and_rope(specs: norm_rope.Inputs[Spec], options: norm_rope.Options) -> Launch:
    (B, T, Hq, D), Hk = specs.q.shape, specs.k.shape[2]
    scale = options.scale / math.tau
    rounded = float(np.float32(scale))
    buffers = fields("q k offset") | optional(specs, q_weight="float32", k_weight="float32")
    buffers |= {
        "rates": rates_of(options.of_rope),
        "scale_high": rounded,
        "scale_low": scale - rounded,
    }
    template: Template = {
        "D": D,
        "Pairs": options.dims // 2,
        "Traditional": bool(options.traditional),
        "HasPeriods": options.base is None,
        "QWeighted": specs.q_weight is not None,
        "KWeighted": specs.k_weight is not None,
    }
    return Launch(
        "rowwise/norm_rope",
        buffers | {"T": T, "Hq": Hq, "Hk": Hk, "eps": float(options.eps)},
        dict(zip(["new_q", "new_k"], norm_rope.results(specs, options), strict=True)),
        template,
        (Hq + Hk, B * T),
        strided=True,
        aliases={"offset_step": "offset_strides[0]" if specs.offset.size > 1 else "0"},
    )


def keep_top(specs: sampling.Logits[Spec], top: sampling.Top) -> Launch:
    (B, T, V), dtype = specs.x
    template: Template = {
        "Width": _run_width(V),
        "Groups": MOST_GROUPS,
        "Bits": _SIGNIFICANT_BITS[dtype],
        "ByNumber": bool(top.number),
    }
    buffers = fields("x") | {"V": V, "amount": float(top.number or top.mass)}
    grid = MOST_GROUPS, B * T
    return Launch("rowwise/keep_top", buffers, {"kept": specs.x}, template, grid, group=grid[0])
