"""The launch plans of attention, and of the merge of its splits."""

import math

from mlxkernels.core.arrays import Spec
from mlxkernels.metal.launch import (
    LEAST_DEVICE_SIZE,
    Buffer,
    Field,
    Launch,
    Template,
    fields,
    floats,
    optional,
    passed,
)
from mlxkernels.ops.attention import inputs as attention
from mlxkernels.ops.attention.inputs import (
    MAX_SPLITS,
    MAX_TOKENS,
    MIN_KEYS_TO_SPLIT,
    Inputs,
    Options,
)

MAX_WIDTH = 256  # of a head
_THREADGROUPS = 512  # wanted in a launch, to fill a large GPU
_QUERY_BYTES = 16384  # of threadgroup memory
_MERGED_CHANNELS = 16  # by one simdgroup


def _rows_of_a_head(specs: Inputs[Spec], options: Options) -> int:
    sizes = attention.sizes_of(specs, options)
    return sizes.Tq * sizes.H // sizes.Hk


def tiles_for(specs: Inputs[Spec], options: Options) -> int:
    """How many tiles of eight rows a threadgroup owns. They share each decoded key and value."""
    rows, query = _rows_of_a_head(specs, options), Spec(specs.q.shape[3:], specs.q.dtype)
    # Four tiles leave too few registers for codes with float32 queries, or in small groups.
    is_tight = specs.k_scales is not None and (
        query.dtype == "float32" or query.size // specs.k_scales.shape[3] < 64
    )
    if rows > 16 and 32 * query.nbytes <= _QUERY_BYTES and not (is_tight and query.size > 64):
        return 4
    return 2 if rows > 8 else 1


def _parts_for(tiles: int, Dv: int) -> int:
    """Among how many simdgroups a value's channels are shared, so that sums take 32 registers."""
    return next(parts for parts in (1, 2, 4, 8) if tiles * Dv <= 128 * parts)


def _longest_run(specs: Inputs[Spec], tiles: int) -> int:
    """The channels that a lane reads at once. Several tiles of rows leave them fewer registers."""
    return 16 if tiles > 1 or "float32" in (specs.k.dtype, specs.v.dtype) else 32


def _row_blocks(specs: Inputs[Spec], options: Options) -> int:
    return math.ceil(_rows_of_a_head(specs, options) / (8 * tiles_for(specs, options)))


def splits_for(specs: Inputs[Spec], options: Options, positions: int) -> int:
    """Enough parts of the keys to fill the GPU. Only the bit length of `positions` matters."""
    if options.splits or positions < MIN_KEYS_TO_SPLIT:
        return options.splits or 1
    sizes = attention.sizes_of(specs, options)
    wanted = _THREADGROUPS // (sizes.B * sizes.Hk * _row_blocks(specs, options))
    # Each split writes its sums, so one with more rows must read more keys to be worth that.
    least_keys = 64 if tiles_for(specs, options) == 1 else 128
    possible = (1 << (positions.bit_length() - 1)) // least_keys
    return max(min(wanted, possible, MAX_SPLITS), 1)


def _outputs(specs: Inputs[Spec], options: Options, splits: int = 1) -> dict[str, Spec]:
    y, lse = attention.results(specs, options)
    if splits == 1:
        return {"y": y, "lse": lse}
    sums, stats = (max(splits * size, LEAST_DEVICE_SIZE) for size in (y.size, 2 * lse.size))
    return floats(y=(sums,), lse=(stats,))


def simdgroup(specs: Inputs[Spec], options: Options, splits: int) -> Launch:
    """Every input is read where it lies, by its strides: a copy would be the whole cache."""
    B, Tq, H, D, Hk, Dv, _, _ = attention.sizes_of(specs, options)
    tiles = tiles_for(specs, options)
    parts = _parts_for(tiles, Dv)
    group = max(parts, 4)
    channels_of_a_scale = MAX_WIDTH if specs.k_scales is None else D // specs.k_scales.shape[3]
    left, right = (MAX_TOKENS if side is None else side for side in options.window)
    buffers: dict[str, Buffer] = fields("q k v") | optional(specs, table="int32", ranges="int32")
    buffers |= optional(specs, shifts="float32")
    for name in ("k_scales", "k_biases", "v_scales", "v_biases"):
        buffers[name] = Field(name if options.form.bits else name[0])  # floats read none of them
    buffers |= {"paged": specs.table is not None, "has_ranges": specs.ranges is not None}
    buffers |= {"Tq": Tq, "kv_heads": Hk, "G": H // Hk, "heads_first": options.heads_first}
    buffers |= {"left": left, "right": right, "splits": splits}
    buffers |= {"scale": attention.scale_of(options), "softcap": options.softcap}
    template: Template = {
        "Query": specs.q.dtype,
        "Key": specs.k.dtype,
        "Value": specs.v.dtype,
        "Element": specs.q.dtype if splits == 1 else "float32",
        "D": D,
        "Dv": Dv,
        "Bits": options.form.bits,
        "Fp8": options.form.fp8,
        "Group": channels_of_a_scale,
        "LongestRun": min(_longest_run(specs, tiles), channels_of_a_scale),
        "Shifted": specs.shifts is not None,
        "R": tiles,
        "Parts": parts,
    }
    return Launch(
        "attention/simdgroup",
        buffers,
        _outputs(specs, options, splits),
        template,
        (group * splits * _row_blocks(specs, options), B * Hk),
        strided=True,
        group=group,
    )


def merge(specs: Inputs[Spec], options: Options, splits: int) -> Launch:
    outputs = _outputs(specs, options)
    Dv = outputs["y"].shape[3]
    buffers = passed("parts stats") | {"splits": splits}
    grid = math.ceil(Dv / _MERGED_CHANNELS), outputs["lse"].size
    return Launch("attention/merge", buffers, outputs, {"Element": specs.q.dtype, "Dv": Dv}, grid)
