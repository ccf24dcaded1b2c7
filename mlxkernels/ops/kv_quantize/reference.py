"""The preparation of keys and values, in array operations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mlxkernels.core.arrays import Array, Namespace, cast, present
from mlxkernels.core.op import Results
from mlxkernels.ops.kv_quantize import formats, outliers

if TYPE_CHECKING:
    from mlxkernels.ops.kv_quantize.declaration import Inputs, Options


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


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> Results:
    keys = rotate(xp, inputs.k, inputs.turns, options.interleaved)
    rows = [keys if inputs.centres is None else keys - inputs.centres[:, None]]
    rows += [] if inputs.v is None else [inputs.v.astype(xp.float32)]
    if options.mixed:
        rows = [outliers.mix(xp, x, options.group) for x in rows]
    if not options.form.bits:
        return tuple(cast(xp, x, options.dtype) for x in rows)
    stores = [formats.encode(xp, x, options.form, options.group) for x in rows]
    return tuple(x for store in stores for x in present(store))


def decode(xp: Namespace, found: Results, options: Options) -> Results:
    """The keys and the values that the results stand for."""
    if not options.form.bits:
        return [x.astype(xp.float32) for x in found]
    return [formats.decode(xp, store, options.form) for store in formats.stores_in(found)]
