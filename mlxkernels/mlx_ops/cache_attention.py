"""A long prefill on a quantized or paged cache, through MLX's fused attention.

That takes only dense keys and values, and gives no log-sum-exp by which blocks of keys could be
joined. So a block is some key heads of one row. Each is decoded once the one before it is done.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxkernels.core.arrays import Spec, present
from mlxkernels.core.kernel import MLX_OWN, Kernel, Run
from mlxkernels.core.op import Results
from mlxkernels.mlx_ops import fused_attention
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Options, Signature, extent, sizes_of, stores_of
from mlxkernels.ops.attention.key_ranges import batch_ranges
from mlxkernels.ops.kv_quantize import formats

_LEAST_QUERIES = 128  # with fewer, decoding the whole cache costs more than it saves
_BLOCK_BYTES = 2**22  # of decoded keys and values, unless a single head has more
_MLX_GROUPS = (32, 64, 128)  # of the channels that share a scale in `mx.dequantize`


class _Row(NamedTuple):
    """Its queries that see a key lie together, and the last of them sees all its keys."""

    place: int  # in the batch
    queries: slice
    keys: int


def _supports(signature: Signature) -> str | None:
    specs, options = signature.specs, signature.options
    _, Tq, H, D, Hk, Dv, _, _ = sizes_of(specs, options)
    # Only a cache puts its heads first. Its ranges say no more than how long each row is.
    if not options.heads_first or options.traced_ranges or Tq < _LEAST_QUERIES:
        return f"it is for {_LEAST_QUERIES} or more queries on a cache"
    if fused_attention.has_extras(signature):
        return fused_attention.LACKS_AN_OPTION
    shapes = (1, Tq, H, D), (1, Tq, Hk, D), (1, Tq, Hk, Dv)
    return fused_attention.refusal(options, *(Spec(x, _dtype(specs)) for x in shapes))


def _dtype(specs: Inputs[Spec]) -> str:
    """The one in which it attends. It holds the queries, and the stored floats or scales."""
    stored = specs.k_scales or specs.k, specs.v_scales or specs.v
    return specs.q.dtype if all(x.dtype == specs.q.dtype for x in stored) else "float32"


def _rows(inputs: Inputs[Any], options: Options) -> Iterator[_Row]:
    (B, Tq), (_, positions) = inputs.q.shape[:2], extent(inputs, options)
    if inputs.ranges is None:
        ranges = batch_ranges(options.window, Tq, [Tq] * B, [positions] * B)
    else:
        ranges = np.array(inputs.ranges)
    for index, stops in enumerate(ranges[..., 1]):
        if len(seeing := np.flatnonzero(stops)):
            yield _Row(index, slice(int(seeing[0]), int(seeing[-1]) + 1), int(stops.max()))


def _stored(inputs: Inputs[Any], x: Any, row: _Row, heads: slice) -> mx.array:
    """[heads, keys, channels], from one of a cache's arrays."""
    if inputs.table is None:
        return x[row.place, heads, : row.keys]
    pages = inputs.table[row.place, : -(-row.keys // x.shape[2])]
    return x[:, heads].swapaxes(0, 1)[:, pages].flatten(1, 2)[:, : row.keys]


def _decoded(arrays: list[mx.array], form: formats.Format, dtype: mx.Dtype) -> mx.array:
    """[1, keys, heads, D], from the floats of a block, or from its codes, scales and biases."""
    data, *factors = arrays
    group = formats.width(data, form) // factors[0].shape[2] if factors else 0
    if group in _MLX_GROUPS and not form.fp8:
        scales, biases = (x.astype(dtype) for x in factors)
        data = mx.dequantize(data, scales, biases, group_size=group, bits=form.bits)
    elif factors:
        data = formats.decode(mx, formats.Store(*arrays), form)  # type: ignore[assignment]
    return data.astype(dtype).swapaxes(0, 1)[None]


def _bind(signature: Signature) -> Run[Inputs[Any]]:
    options, dtype = signature.options, getattr(mx, _dtype(signature.specs))
    B, Tq, H, D, Hk, Dv, _, _ = sizes_of(signature.specs, options)
    G = H // Hk

    def attend(inputs: Inputs[Any], row: _Row, heads: slice) -> mx.array:
        q = inputs.q[row.place : row.place + 1, row.queries, heads.start * G : heads.stop * G]
        stored = [[_stored(inputs, x, row, heads) for x in present(y)] for y in stores_of(inputs)]
        k, v = (_decoded(arrays, options.form, dtype) for arrays in stored)
        y = fused_attention.in_bounded_memory(options, q.astype(dtype), k, v)
        return y.astype(inputs.q.dtype)

    def run(inputs: Inputs[Any], cotangents: Results = ()) -> Results:
        y, given = mx.zeros((B, Tq, H, Dv), inputs.q.dtype), inputs
        for row in _rows(inputs, options):
            rows_of_head = row.keys + G * len(range(Tq)[row.queries])
            count = max(_BLOCK_BYTES // (rows_of_head * (D + Dv) * dtype.size), 1)
            for first in range(0, Hk, count):
                heads = slice(first, min(first + count, Hk))
                block = attend(given, row, heads)
                y[row.place, row.queries, first * G : heads.stop * G] = block[0]
                given = _after(inputs, block)
        return y, mx.zeros((B, Tq, H))  # nobody asked for the log-sum-exp

    return run


def _after(inputs: Inputs[Any], earlier: mx.array) -> Inputs[Any]:
    """The same inputs, which MLX hands on only once it has computed `earlier`."""
    return Inputs._make(x if x is None else mx.depends([x], [earlier])[0] for x in inputs)


KERNEL = Kernel(
    op=OP,
    variant=MLX_OWN,
    summary="mx.fast.scaled_dot_product_attention, on a few decoded heads at a time",
    supports=_supports,
    bind=_bind,
    goes_first=True,
)
