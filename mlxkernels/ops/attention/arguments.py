"""From arguments to a call of attention: for the op, the cache, the ports and mlx-lm."""

import numpy as np

from mlxkernels.core.arrays import Array, Kind, namespace
from mlxkernels.core.checks import ACTIVATIONS, Checker
from mlxkernels.core.tracing import is_traced
from mlxkernels.ops.attention.inputs import MAX_SPLITS, MAX_TOKENS, Inputs, Options
from mlxkernels.ops.attention.key_ranges import Window, packed_ranges
from mlxkernels.ops.kv_quantize.formats import Store

_MAX_SOFTCAP = float(np.finfo(np.float32).max)


def check_arrays(check: Checker, **arrays: tuple[Array, str]) -> dict[str, int]:
    """Checks arrays against layouts that end with heads and channels, and gives the sizes."""
    sizes: dict[str, int] = {}
    for name, (x, layout) in arrays.items():
        check.shape(name, x, sizes, layout)
        check.dtype(name, x, ACTIVATIONS)
        check.not_empty(name, x, x.ndim - 2, "one head and one channel")
        check.count(f"the length of {name}", x.shape[-3], 0, MAX_TOKENS)
    if "Hk" in sizes:
        check.multiple("q has {} heads", sizes["H"], "k's {}", sizes["Hk"])
    return sizes


def checked_options(
    check: Checker,
    scale: object,
    causal: object,
    window: object,
    softcap: object = None,
    num_splits: object = None,
    needs_lse: bool = True,
) -> Options:
    left, right = (None, None) if window is None else _checked_sides(check, window)
    cap = 0.0 if softcap is None else check.number("softcap", softcap)
    if cap < 0:
        raise check.value_error(f"softcap is {cap}; expected a positive number, or 0 for none.")
    if cap > _MAX_SOFTCAP:
        raise check.value_error(f"softcap is {cap}, which is too large for float32.")
    return Options(
        None if scale is None else check.number("scale", scale),
        Window(left, 0 if check.flag("causal", causal) else right),
        cap,
        0 if num_splits is None else check.count("num_splits", num_splits, 0, MAX_SPLITS),
        needs_lse=needs_lse,
    )


def _checked_sides(check: Checker, window: object) -> list[int | None]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise check.type_error(f"window is {window!r}; expected (left, right).")
    sides: list[int | None] = []
    for side in window:
        count = -1 if side is None else check.count("a side of window", side, -1)
        sides.append(count if 0 <= count < MAX_TOKENS else None)
    return sides


def inputs_of(q: Array, k: Store, v: Store, table: Array, ranges: Array) -> Inputs[Array]:
    return Inputs(q, k.data, v.data, k.scales, k.biases, v.scales, v.biases, table, ranges)


def sequence_ranges(
    kind: Kind, options: Options, Tq: int, offsets: Array, first: Array, keys: Array
) -> tuple[Array, Options]:
    """The ranges of packed queries, from their offsets and each sequence's first key and count.

    The options that come back say whether those ranges can be read.
    """
    xp, arrays = namespace(kind), (offsets, first, keys)
    if is_traced(kind, [x for x in arrays if not isinstance(x, np.ndarray)]):
        ranges = packed_ranges(xp, options.window, Tq, *map(xp.array, arrays))
        return ranges, options._replace(traced_ranges=True)
    known = (np.array(x, int) for x in arrays)
    return xp.array(packed_ranges(np, options.window, Tq, *known)), options
