"""Launches attention, and the merge of its splits."""

import math

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math import attention
from mlxkernels.metal.kernel import Compiler, floats, launch, or_placeholder
from mlxkernels.metal.sequence import MAX_COUNT

VARIANTS = ("simdgroup",)

_MAX_WIDTH = 256
_SIMDGROUPS = 512  # wanted in a launch, to fill a large GPU


def refusal(variant: str, call: Call) -> str | None:
    B, Tq, H, D, _, Dv, _, positions = attention.sizes_of(call.inputs, call.options)
    if max(D, Dv) > _MAX_WIDTH:
        return f"the Metal kernel takes heads up to {_MAX_WIDTH}, not {max(D, Dv)}"
    if B * Tq * H * max(call.options.splits, 1) > MAX_COUNT or positions > 2**30:
        return f"the Metal kernel takes B * Tq * H * splits up to {MAX_COUNT}, and 2^30 keys"
    return None


def plan(inputs: attention.Inputs, options: attention.Options) -> tuple[int, int]:
    """Tiles of eight rows in a simdgroup, and splits. Two tiles share each decoded key."""
    sizes = attention.sizes_of(inputs, options)
    tiles = 2 if sizes.Tq * sizes.H > 8 * sizes.Hk and max(sizes.D, sizes.Dv) <= 128 else 1
    return tiles, attention.splits_for(sizes, options, 8 * tiles, _SIMDGROUPS)


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    inputs, options = call.inputs, call.options
    B, Tq, H, D, Hk, Dv, page_size, positions = attention.sizes_of(inputs, options)
    (tiles, splits), rows = plan(inputs, options), B * Tq * H
    results = dict(zip(("y", "lse"), attention.results(inputs, options), strict=True))
    # The stores are read where they lie, by their strides: a copy would be the whole cache.
    stores = {name: getattr(inputs, name) for name in inputs._fields[1:7]}
    buffers = {name: stores[name[0]] if x is None else x for name, x in stores.items()}
    dense = {
        "q": inputs.q,
        "table": or_placeholder(inputs.table, mx.int32),
        "ranges": inputs.ranges,
    }
    buffers |= {name: mx.contiguous(x) for name, x in dense.items()}
    buffers |= {"kv_heads": Hk, "page_size": page_size, "splits": splits}
    buffers |= {"pages": 0 if inputs.table is None else positions // page_size}
    buffers |= {
        "heads_first": int(options.heads_first),
        "scale": options.scale,
        "softcap": options.softcap,
    }
    y, lse = launch(
        compiler,
        "attention/simdgroup",
        buffers,
        results if splits == 1 else floats(y=(splits, rows, Dv), lse=(splits, rows, 2)),
        {
            "Element": inputs.q.dtype if splits == 1 else mx.float32,
            "D": D,
            "Dv": Dv,
            "Bits": options.form.bits,
            "Fp8": options.form.fp8,
            "Group": 1 if inputs.k_scales is None else D // inputs.k_scales.shape[3],
            "R": tiles,
            "Split": splits > 1,
        },
        (splits * math.ceil(Tq * H // Hk / (8 * tiles)), B * Hk),
        strided=True,
    )
    if splits > 1:
        parts, template = {"parts": y, "stats": lse}, {"Element": inputs.q.dtype}
        y, lse = launch(compiler, "attention/merge", parts, results, template, (rows, 1))
    return y, lse
