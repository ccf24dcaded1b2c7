"""The launch plans of attention, and of the merge of its splits."""

import math

from mlxkernels.algorithms import attention_inputs as attention
from mlxkernels.algorithms.attention_inputs import Inputs, Options, Sizes
from mlxkernels.core.arrays import Spec
from mlxkernels.metal.launch import Absent, Buffer, Field, Launch, fields, floats, passed

_SIMDGROUPS = 512  # wanted in a launch, to fill a large GPU


def tiles_for(sizes: Sizes) -> int:
    """How many tiles of eight rows a simdgroup owns. Two tiles share each decoded key."""
    return 2 if sizes.Tq * sizes.H > 8 * sizes.Hk and max(sizes.D, sizes.Dv) <= 128 else 1


def splits_for(sizes: Sizes, options: Options, positions: int) -> int:
    return attention.splits_for(sizes, options, positions, 8 * tiles_for(sizes), _SIMDGROUPS)


def _outputs(specs: Inputs[Spec], options: Options) -> dict[str, Spec]:
    y, lse = attention.results(specs, options)
    return {"y": y, "lse": lse}


def simdgroup(specs: Inputs[Spec], options: Options, splits: int) -> Launch:
    """The stores are read where they lie, by their strides: a copy would be the whole cache."""
    B, Tq, H, D, Hk, Dv, _, _ = sizes = attention.sizes_of(specs, options)
    tiles, rows = tiles_for(sizes), B * Tq * H
    buffers: dict[str, Buffer] = fields("k v")
    for name in ("k_scales", "k_biases", "v_scales", "v_biases"):
        buffers[name] = Field(name if options.form.bits else name[0])  # floats read none of them
    buffers |= passed("q table ranges page_size pages")
    if specs.table is None:
        buffers |= {"table": Absent("int32"), "pages": 0}
    buffers |= {"kv_heads": Hk, "splits": splits, "heads_first": int(options.heads_first)}
    buffers |= {"scale": attention.scale_of(options), "softcap": options.softcap}
    shares = floats(y=(splits, rows, Dv), lse=(splits, rows, 2))
    return Launch(
        "attention/simdgroup",
        buffers,
        _outputs(specs, options) if splits == 1 else shares,
        {
            "Element": specs.q.dtype if splits == 1 else "float32",
            "D": D,
            "Dv": Dv,
            "Bits": options.form.bits,
            "Fp8": options.form.fp8,
            "Group": 1 if specs.k_scales is None else D // specs.k_scales.shape[3],
            "R": tiles,
            "Split": splits > 1,
        },
        (splits * math.ceil(Tq * H // Hk / (8 * tiles)), B * Hk),
        strided=True,
    )


def merge(specs: Inputs[Spec], options: Options) -> Launch:
    buffers, grid = passed("parts stats"), (math.prod(specs.q.shape[:3]), 1)
    return Launch(
        "attention/merge", buffers, _outputs(specs, options), {"Element": specs.q.dtype}, grid
    )
