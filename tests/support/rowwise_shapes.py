"""Calls of the row-wise ops that have GPU kernels, on zeros."""

import mlx.core as mx

from mlxkernels.ops.rowwise import add_norm, norm_rope
from mlxkernels.ops.rowwise.sampling import KEEP_TOP, Logits, Top
from mlxkernels.runtime.call import Call


def _sum(dtype, D):
    x = mx.zeros((1, 1, D), dtype)
    return Call(add_norm.OP, add_norm.Inputs(x, x, x[0, 0]), add_norm.Options(1e-6))


def _heads(dtype, H, D, dims, has_periods=False):
    """With periods, the offset has an axis."""
    q, weight = mx.zeros((1, 1, H, D), dtype), mx.zeros(D, dtype)
    rest = (mx.array([0]), mx.ones(dims // 2)) if has_periods else (mx.array(0),)
    inputs = norm_rope.Inputs(q, q[:, :, :4], weight, weight, *rest)
    options = norm_rope.Options(1e-6, dims, False, None if has_periods else 1e7)
    return Call(norm_rope.OP, inputs, options)


def _logits(dtype, V, top):
    return Call(KEEP_TOP, Logits(mx.zeros((1, 1, V), dtype)), top)


REAL = {
    "sum": (_sum, 2560),
    "widest sum": (_sum, 8192),
    "heads": (_heads, 16, 256, 64),
    "heads with periods": (_heads, 32, 128, 128, True),
    "top-k": (_logits, 248320, Top(number=20)),
    "top-p": (_logits, 248320, Top(mass=0.95)),
}
_SMALL = [(_sum, 6), (_heads, 1, 6, 4), (_heads, 1, 6, 4, True), (_logits, 6, Top(2))]


def real_call(name):
    make, *sizes = REAL[name]
    return make(mx.bfloat16, *sizes)


def calls(dtype, small):
    """Small ones have inputs of under eight elements."""
    shapes = _SMALL if small else REAL.values()
    return [make(getattr(mx, dtype), *sizes) for make, *sizes in shapes]
