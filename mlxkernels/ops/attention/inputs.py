"""The arrays and options of a call of attention, as every back end gets them.

Most masks come down to one range of key positions for each query. A row's position p lies
in page `table[b, p // page_size]`; without a table, row b is page b.
"""

import functools
from typing import Annotated, Generic, NamedTuple, TypeAlias

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, Kind, ShapedT, Spec, dtype_name, float32, namespace
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Input, Role
from mlxkernels.ops.attention.key_ranges import Window, batch_ranges
from mlxkernels.ops.kv_quantize import formats
from mlxkernels.ops.kv_quantize.formats import Format, Store

MAX_TOKENS = 2**30  # positions are int32
MAX_SPLITS = 128
MIN_KEYS_TO_SPLIT = 256  # on Metal, where fewer are not worth the launch that merges splits
_STORED = (*ACTIVATIONS, "uint32")


class Inputs(NamedTuple, Generic[ShapedT]):
    q: Annotated[ShapedT, Input(Role.TOKENS, "B Tq H D", ACTIVATIONS)]
    # [pages, page_size, Hk, row], or with `heads_first` [pages, Hk, page_size, row].
    k: Annotated[ShapedT, Input(Role.MEMORY, None, _STORED)]
    v: Annotated[ShapedT, Input(Role.MEMORY, None, _STORED)]
    k_scales: Annotated[ShapedT | None, Input(Role.CONSTANT)] = None
    k_biases: Annotated[ShapedT | None, Input(Role.CONSTANT)] = None
    v_scales: Annotated[ShapedT | None, Input(Role.CONSTANT)] = None
    v_biases: Annotated[ShapedT | None, Input(Role.CONSTANT)] = None
    table: Annotated[ShapedT | None, Input(Role.CONSTANT, "B width", ["int32"])] = None
    # A query's first key, and the one after its last. Without it, every row has all its keys,
    # and `Options.window` alone limits them.
    ranges: Annotated[ShapedT | None, Input(Role.CONSTANT, "B Tq two", ["int32"])] = None
    # False hides a key within the range.
    seen: Annotated[ShapedT | None, Input(Role.CONSTANT, "B Tq Tk", ["bool"])] = None
    # It is added to a query's scores before a softcap.
    shifts: Annotated[ShapedT | None, Input(Role.CONSTANT, "B Tq H", ["float32"])] = None
    # An additive mask. It is added to the scores after a softcap.
    bias: Annotated[ShapedT | None, Input(Role.CONSTANT, "B Tq H Tk", ACTIVATIONS)] = None


class Options(NamedTuple):
    scale: float | None  # None until it is standardised, for `D ** -0.5`
    window: Window = Window()
    softcap: float = 0.0  # for none
    splits: int = 0  # for automatic
    form: Format = Format()
    heads_first: bool = False
    needs_lse: bool = True  # otherwise the second result may hold anything
    traced_ranges: bool = False  # their values cannot be read while the call is built
    ends_in_window: bool = False  # no range ends later than it would with `window` alone


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


class Sizes(NamedTuple):
    B: int
    Tq: int
    H: int
    D: int
    Hk: int
    Dv: int
    page_size: int
    positions: int  # that a row can address


def stores_of(inputs: Inputs[Array]) -> tuple[Store, Store]:
    keys = Store(inputs.k, inputs.k_scales, inputs.k_biases)
    return keys, Store(inputs.v, inputs.v_scales, inputs.v_biases)


def extent(inputs: Inputs[ShapedT], options: Options) -> tuple[int, int]:
    """The size of a page, and the positions that a row can address. Both may grow as it decodes."""
    page_size = inputs.k.shape[2 if options.heads_first else 1]
    return page_size, page_size if inputs.table is None else page_size * inputs.table.shape[1]


def sizes_of(inputs: Inputs[ShapedT], options: Options) -> Sizes:
    Hk, Dv = inputs.k.shape[1 if options.heads_first else 2], formats.width(inputs.v, options.form)
    return Sizes._make((*inputs.q.shape, Hk, Dv, *extent(inputs, options)))


def results(inputs: Inputs[ShapedT], options: Options) -> tuple[Spec, Spec]:
    """The specs of the output and of the log-sum-exp."""
    rows, Dv = inputs.q.shape[:3], formats.width(inputs.v, options.form)
    return Spec((*rows, Dv), dtype_name(inputs.q)), float32(*rows)


def scale_of(options: Options) -> float:
    assert options.scale is not None, "the call has not been standardised"
    return options.scale


def whole_ranges(kind: Kind, window: Window, B: int, Tq: int, positions: int) -> Array:
    """The ranges of a call that was given none."""
    return ragged_ranges(kind, window, Tq, (Tq,) * B, (positions,) * B)


@functools.lru_cache(maxsize=8)  # all layers of a model ask for the same ones
def ragged_ranges(
    kind: Kind, window: Window, Tq: int, queries: tuple[int, ...], keys: tuple[int, ...]
) -> Array:
    """From each row's counts of queries and of keys. JAX takes them as a NumPy array."""
    if kind == "mlx" and Tq == 1 and window.left is None:  # decoding, where NumPy would be slow
        stops = [held if asks else 0 for asks, held in zip(queries, keys, strict=True)]
        return namespace("mlx").array([[[0, stop]] for stop in stops])
    ranges = batch_ranges(window, Tq, queries, keys)
    return namespace("mlx").array(ranges) if kind == "mlx" else ranges
