"""What every back end knows of a call of attention.

Every kind of mask comes down to one range of key positions for each query. A row's position p lies
in page `table[b, p // page_size]`; without a table, row b is page b.
"""

from typing import NamedTuple

from mlxkernels import _platform
from mlxkernels._arrays import Array, Namespace, Spec, dtype_name
from mlxkernels._math import formats
from mlxkernels._math.formats import Format, Store

_MIN_SPLIT_KEYS = 512
MAX_SPLITS = 128


class Inputs(NamedTuple):
    q: Array  # [B, Tq, H, D]
    k: Array  # [pages, page_size, Hk, row], or with `heads_first` [pages, Hk, page_size, row]
    v: Array
    k_scales: Array | None
    k_biases: Array | None
    v_scales: Array | None
    v_biases: Array | None
    table: Array | None  # [B, any] int32
    ranges: Array  # [B, Tq, 2] int32: a query's first key, and the one after its last

    @property
    def stores(self) -> tuple[Store, Store]:
        return Store(self.k, *self[3:5]), Store(self.v, *self[5:7])


class Options(NamedTuple):
    scale: float
    softcap: float = 0.0  # for none
    splits: int = 0  # for automatic
    form: Format = Format()
    heads_first: bool = False
    dense_mask: str | None = None  # "full" or "causal", if MLX's own attention computes the same


class Sizes(NamedTuple):
    B: int
    Tq: int
    H: int
    D: int
    Hk: int
    Dv: int
    page_size: int
    positions: int  # that a row can address


def sizes_of(inputs: Inputs, options: Options) -> Sizes:
    page_size, Hk = inputs.k.shape[1:3][:: -1 if options.heads_first else 1]
    pages = 1 if inputs.table is None else inputs.table.shape[1]
    Dv = formats.width(inputs.v, options.form)
    return Sizes._make((*inputs.q.shape, Hk, Dv, page_size, pages * page_size))


def results(inputs: Inputs, options: Options) -> tuple[Spec, Spec]:
    """The output, and the log-sum-exp."""
    rows, Dv = inputs.q.shape[:3], formats.width(inputs.v, options.form)
    return Spec((*rows, Dv), dtype_name(inputs.q)), Spec(rows, "float32")


def splits_for(sizes: Sizes, options: Options, tile: int, wanted: int) -> int:
    """Enough for `wanted` tasks of `tile` query rows each. It depends on the shapes alone."""
    tasks = sizes.B * sizes.Hk * -(-sizes.Tq * sizes.H // (sizes.Hk * tile))
    return options.splits or max(
        min(wanted // tasks, sizes.positions // _MIN_SPLIT_KEYS, MAX_SPLITS), 1
    )


def fused(mx: Namespace, inputs: Inputs, options: Options) -> tuple[Array, Array] | None:
    """By MLX's fused kernel, lazily, or None if it has none for this. The log-sum-exp is void."""
    if options.dense_mask is None or _platform.of_mlx() == "cpu":
        return None
    heads_first = (x.swapaxes(1, 2) for x in inputs[:3])
    mask = "causal" if options.dense_mask == "causal" else None
    try:
        y = mx.fast.scaled_dot_product_attention(
            *heads_first, scale=options.scale, mask=mask, force_fused=True
        )
    except (ValueError, RuntimeError):
        return None
    return y.swapaxes(1, 2), mx.zeros(inputs.q.shape[:3])
