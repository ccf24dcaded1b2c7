"""What an append does to new keys and values before they are written: RoPE, and then the format."""

from typing import NamedTuple

from mlxkernels._arrays import Array, Namespace, Spec, cast, present
from mlxkernels._math import formats


class Inputs(NamedTuple):
    k: Array  # [B, T, Hk, D]
    v: Array
    turns: Array | None  # [B, T, 2, pairs]: for each pair, a cosine and a sine with any xPos factor


class Options(NamedTuple):
    form: formats.Format
    group: int
    dtype: str  # of the data
    interleaved: bool

    def results(self, shape: tuple[int, ...]) -> list[Spec]:
        """The keys' store, and then the values'."""
        *rows, D = shape
        if not self.form.bits:
            return [Spec(shape, self.dtype)] * 2
        by_group = Spec((*rows, D // self.group), "bfloat16")
        return [Spec((*rows, D * self.form.bits // 32), self.dtype), by_group, by_group] * 2


def rotate(xp: Namespace, x: Array, turns: Array | None, interleaved: bool) -> Array:
    """In float32. Channels past the pairs are left alone."""
    x = x.astype(xp.float32)
    if turns is None:
        return x
    cos, sin, pairs = turns[:, :, None, 0], turns[:, :, None, 1], turns.shape[3]
    a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
    if interleaved:
        a, b = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    turned = xp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    return xp.concatenate([turned.reshape(*x.shape[:3], 2 * pairs), x[..., 2 * pairs :]], axis=-1)


def directly(xp: Namespace, inputs: Inputs, options: Options) -> tuple[Array, ...]:
    rows = rotate(xp, inputs.k, inputs.turns, options.interleaved), inputs.v.astype(xp.float32)
    if not options.form.bits:
        return tuple(cast(xp, x, options.dtype) for x in rows)
    return tuple(x for row in rows for x in present(formats.encode(xp, row, *options[:2])))
