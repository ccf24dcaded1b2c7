"""The vector that a quantized cache takes off its keys. See `ops/kv_quantize/outliers.py`."""

from collections.abc import Sequence

import numpy as np

from mlxkernels.core.arrays import Array, Kind, namespace
from mlxkernels.ops.kv_quantize import declaration as kv_quantize
from mlxkernels.ops.kv_quantize import outliers
from mlxkernels.ops.kv_quantize.reference import rotate


def with_new_rows(
    kind: Kind,
    centres: Array | None,
    starts: Sequence[int],
    counts: Sequence[int],
    inputs: kv_quantize.Inputs[Array],
    interleaved: bool,
) -> Array:
    """The centres, `[B, Hk, D]`, for an append. Rows that hold no token yet get new ones."""
    xp, turns = namespace(kind), None if inputs.turns is None else inputs.turns[:, :2]
    keys = rotate(xp, inputs.k[:, :2], turns, interleaved)
    has_second = xp.array(np.array(counts) > 1)[:, None, None]
    new = outliers.centre_of(xp, keys[:, 0], keys[:, -1], has_second)
    if centres is None:
        return new
    return xp.where(xp.array(np.array(starts) == 0)[:, None, None], new, centres)


def score_shifts(kind: Kind, centres: Array, mixed_q: Array, group: int, scale: float) -> Array:
    """`[B, Tq, H]`: by how much a query's scores fall short of those of the original keys."""
    (B, Tq, H, D), Hk = mixed_q.shape, centres.shape[1]
    mixed = outliers.mix(namespace(kind), centres, group)[:, None, :, None]
    return scale * (mixed_q.reshape(B, Tq, Hk, H // Hk, D) * mixed).sum(axis=-1).reshape(B, Tq, H)
