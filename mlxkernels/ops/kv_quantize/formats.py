"""How keys and values are stored: as floats, or as codes with a scale and a bias for each group.

A value is `scale * code + bias`. Codes fill uint32 words from the low bits up, as in `mx.quantize`.
An fp8 code is an e4m3 number.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mlxkernels.core.arrays import Array, Namespace, Shaped, cast

FP8_MAX = 448.0


class Format(NamedTuple):
    bits: int = 0  # of a code, or 0 for floats
    fp8: bool = False


class Store(NamedTuple):
    """Rows of keys or of values, on any leading axes."""

    data: Array
    scales: Array | None = None
    biases: Array | None = None


def stores_in(arrays: Sequence[Array]) -> tuple[Store, Store]:
    """Splits a list that holds the arrays of the keys' store, and then those of the values'."""
    half = len(arrays) // 2
    return Store(*arrays[:half]), Store(*arrays[half:])


def width(data: Shaped, form: Format) -> int:
    """The channels in a row."""
    return data.shape[-1] * (32 // form.bits if form.bits else 1)


def decode(xp: Namespace, store: Store, form: Format) -> Array:
    """The values that a store holds, in float32."""
    data, scales, biases = store
    if scales is None or biases is None:
        return data.astype(xp.float32)
    codes = (data[..., None] >> _shifts(xp, form)) & (2**form.bits - 1)
    codes = codes.reshape(*scales.shape, width(data, form) // scales.shape[-1])
    values = from_fp8(xp, codes) if form.fp8 else codes.astype(xp.float32)
    scales, biases = (x[..., None].astype(xp.float32) for x in (scales, biases))
    return (values * scales + biases).reshape(*data.shape[:-1], width(data, form))


def encode(xp: Namespace, x: Array, form: Format, group: int) -> Store:
    """Scales and biases are bfloat16. Codes are chosen after those have been rounded."""

    def rounded(value: Array) -> Array:
        return cast(xp, value, "bfloat16").astype(xp.float32)

    def normalised(scale: Array, bias: Array) -> Array:
        return (groups - bias) / xp.where(scale > 0, scale, 1.0)

    def nearest(scale: Array, bias: Array) -> Array:
        return xp.clip(xp.round(normalised(scale, bias)), 0, top)

    groups, top = x.reshape(*x.shape[:-1], -1, group), 2**form.bits - 1
    if form.fp8:
        bias = rounded(groups.mean(axis=-1, keepdims=True))
        scale = rounded(xp.abs(groups - bias).max(axis=-1, keepdims=True) / FP8_MAX)
        codes = _to_fp8(xp, normalised(scale, bias))
    else:
        bias = rounded(groups.min(axis=-1, keepdims=True))
        scale = rounded((groups.max(axis=-1, keepdims=True) - bias) / top)
        if form.bits == 4:  # so coarse a grid gains from the least-squares line through its codes
            codes, mean = nearest(scale, bias), groups.mean(axis=-1, keepdims=True)
            middle = codes.mean(axis=-1, keepdims=True)
            rise, run = (
                ((codes - middle) * y).sum(axis=-1, keepdims=True)
                for y in (groups - mean, codes - middle)
            )
            scale = rounded(xp.where(run > 0, rise / xp.maximum(run, 0.5), scale))
            bias = rounded(mean - scale * middle)
        codes = nearest(scale, bias)
    fields = codes.astype(xp.uint32).reshape(*x.shape[:-1], -1, 32 // form.bits)
    words = (fields << _shifts(xp, form)).sum(axis=-1).astype(xp.uint32)
    return Store(words, cast(xp, scale[..., 0], "bfloat16"), cast(xp, bias[..., 0], "bfloat16"))


def _shifts(xp: Namespace, form: Format) -> Array:
    return xp.arange(0, 32, form.bits).astype(xp.uint32)


# An e4m3 magnitude of 8 or more is a float32's top bits, less 120 in the exponent. A smaller one
# counts in units of 2^-9.


def from_fp8(xp: Namespace, codes: Array) -> Array:
    size = codes & 0x7F
    normal = ((size + (120 << 3)) << 20).view(xp.float32)
    value = xp.where(size < 8, size.astype(xp.float32) / 512, normal)
    return xp.where(codes > 0x7F, -value, value)


def _to_fp8(xp: Namespace, x: Array) -> Array:
    size = xp.minimum(xp.abs(x), FP8_MAX)
    bits = size.view(xp.uint32)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    code = xp.where(size < 2.0**-6, xp.round(size * 512).astype(xp.uint32), normal) & 0x7F
    return xp.where(x < 0, code | 0x80, code)
