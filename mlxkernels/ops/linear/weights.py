"""The layouts of `mx.quantize`, in which a weight is codes with a scale for each group.

A row is a stream of codes in uint32 words, lowest bit first. In the affine mode a weight is
`scale * code + bias`. In the others a code is a small float, and a scale is a byte.
"""

from typing import NamedTuple

import numpy as np

from mlxkernels.core.arrays import Array, Namespace
from mlxkernels.core.checks import Checker
from mlxkernels.ops.kv_quantize import formats


class Layout(NamedTuple):
    mode: str
    bits: int
    group: int


# The widths of a code and the sizes of a group that each mode allows. The first is the default.
MODES = {
    "affine": ((4, 1, 2, 3, 5, 6, 8), (64, 32, 128)),
    "mxfp4": ((4,), (32,)),
    "mxfp8": ((8,), (32,)),
    "nvfp4": ((4,), (16,)),
}
_FP4_SIZES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_FP4 = np.array([*_FP4_SIZES, *(-size for size in _FP4_SIZES)], np.float32)


def checked_layout(check: Checker, mode: object, bits: object, group_size: object) -> Layout:
    if not isinstance(mode, str) or mode not in MODES:
        raise check.value_error(f"mode is {mode!r}; expected one of {', '.join(MODES)}.")

    def one_of(name: str, value: object, allowed: tuple[int, ...]) -> int:
        number = allowed[0] if value is None else check.count(name, value)
        if number not in allowed:
            listed = " or ".join(map(str, sorted(allowed)))
            raise check.value_error(f"{name} is {number}; the {mode} mode has {listed}.")
        return number

    widths, groups = MODES[mode]
    return Layout(mode, one_of("bits", bits, widths), one_of("group_size", group_size, groups))


def grouped_codes(xp: Namespace, words: Array, layout: Layout) -> Array:
    """The number that each code stands for, as float32 [..., groups, group]."""
    bits = layout.bits
    starts = np.arange(32) * bits  # 32 codes fill a whole number of words
    shifts = xp.array((starts % 32).astype(np.uint32))
    if 32 % bits == 0:
        fields = words[..., None] >> shifts[: 32 // bits]
    else:
        runs = words.reshape(*words.shape[:-1], -1, bits)
        low = xp.take(runs, xp.array(starts // 32), axis=-1)
        high = xp.take(runs, xp.array(np.minimum(starts // 32 + 1, bits - 1)), axis=-1)
        fields = (low >> shifts) | ((high << 1) << (31 - shifts))
    codes = (fields & (2**bits - 1)).reshape(*words.shape[:-1], -1, layout.group)
    if layout.mode == "affine":
        return codes.astype(xp.float32)
    return formats.from_fp8(xp, codes) if bits == 8 else xp.take(xp.array(_FP4), codes)


def dequantized(
    xp: Namespace, words: Array, scales: Array, biases: Array | None, layout: Layout
) -> Array:
    """The weight in float32."""
    if layout.mode == "affine":
        factors = scales.astype(xp.float32)
    elif layout.mode == "nvfp4":
        factors = formats.from_fp8(xp, scales.astype(xp.uint32))
    else:  # the byte is the exponent of a float32
        factors = (scales.astype(xp.uint32) << 23).view(xp.float32)
    values = grouped_codes(xp, words, layout) * factors[..., None]
    if biases is not None:
        values = values + biases.astype(xp.float32)[..., None]
    return values.reshape(*words.shape[:-1], -1)
