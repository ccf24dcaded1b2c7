"""From arguments to a call of attention: for the op, the cache, the ports and mlx-lm."""

from typing import Any, NamedTuple

import numpy as np

from mlxkernels import _arrays, _dispatch
from mlxkernels._arrays import Array, Kind, spec_of
from mlxkernels._call import Call
from mlxkernels._math import attention as rule
from mlxkernels._math.formats import Format, Store
from mlxkernels._math.ranges import Window, key_ranges, packed_ranges
from mlxkernels._validate import ACTIVATIONS, Checker

MAX_TOKENS = 2**30  # positions are int32


def check_arrays(check: Checker, **arrays: tuple[Array, str]) -> dict[str, int]:
    """Each has a layout that ends with heads and channels. The first is the queries."""
    sizes: dict[str, int] = {}
    for name, (x, layout) in arrays.items():
        spec: Any = spec_of(x)
        check.shape(name, spec, sizes, layout)
        check.dtype(name, spec, ACTIVATIONS)
        check.not_empty(name, spec, x.ndim - 2, "one head and one channel")
        check.count(f"the length of {name}", x.shape[-3], 0, MAX_TOKENS)
    if "Hk" in sizes:
        check.multiple("q has {} heads", sizes["H"], "k's {}", sizes["Hk"])
    return sizes


class Settings(NamedTuple):
    window: Window
    options: rule.Options

    @classmethod
    def checked(
        cls,
        check: Checker,
        D: int,
        scale: object,
        causal: object,
        window: object,
        softcap: object = None,
        num_splits: object = None,
    ) -> "Settings":
        sides = (None, None) if window is None else window
        if not isinstance(sides, tuple | list) or len(sides) != 2:
            raise check.type_error(f"window is {window!r}; expected (left, right).")
        counts = (-1 if x is None else check.count("a side of window", x, -1) for x in sides)
        left, right = (n if 0 <= n < MAX_TOKENS else None for n in counts)
        cap = 0.0 if softcap is None else check.number("softcap", softcap)
        if cap < 0:
            raise check.value_error(f"softcap is {cap}; expected a positive number, or 0 for none.")
        splits = (
            0 if num_splits is None else check.count("num_splits", num_splits, 0, rule.MAX_SPLITS)
        )
        factor = D**-0.5 if scale is None else check.number("scale", scale)
        return cls(
            Window(left, 0 if check.flag("causal", causal) else right),
            rule.Options(factor, cap, splits),
        )

    def paged(self, form: Format) -> "Settings":
        """For stores of [pages, Hk, page_size, row]."""
        return self._replace(options=self.options._replace(form=form, heads_first=True))

    def call(
        self,
        check: Checker,
        kind: Kind,
        q: Array,
        k: Store,
        v: Store,
        ranges: Array,
        table: Array | None = None,
        backend: object = None,
    ) -> Call:
        inputs = rule.Inputs(
            q, k.data, v.data, k.scales, k.biases, v.scales, v.biases, table, ranges
        )
        request = _dispatch.backend_request(check, backend)
        return Call(check.op, "attention", kind, inputs, self.options, request, None)


def batch_ranges(
    kind: Kind,
    window: Window,
    Tq: int,
    queries: Array,
    keys: Array,
    first: Array = 0,
) -> Array:
    """The counts have an entry for each row."""
    columns = (np.array(x, int).reshape(-1, 1) for x in (queries, first, keys))
    return _arrays.namespace(kind).array(key_ranges(np, window, np.arange(Tq), *columns))


def sequence_ranges(kind: Kind, window: Window, Tq: int, *arrays: Array) -> Array:
    """From the queries' offsets, and each sequence's first key and count of keys."""
    xp = _arrays.namespace(kind)
    if _arrays.is_traced(kind, arrays):
        return packed_ranges(xp, window, Tq, *map(xp.array, arrays))
    return xp.array(packed_ranges(np, window, Tq, *(np.array(x, int) for x in arrays)))


def run(call: Call, return_lse: bool) -> Array | tuple[Array, Array]:
    inputs, xp = call.inputs, _arrays.namespace(call.kind)
    if (
        0 in inputs.q.shape
        or not rule.sizes_of(inputs, call.options).positions
        or not inputs.k.size
    ):
        _dispatch.plan(call)
        zero = inputs.q[:0].astype(xp.float32).sum()  # zeros made from an input stay on its device
        y, lse = (xp.broadcast_to(zero, spec.shape) for spec in rule.results(inputs, call.options))
        y, lse = (y * 1).astype(inputs.q.dtype), lse - np.float32("inf").item()
    else:
        y, lse = _dispatch.run(call)
    return (y, lse.swapaxes(1, 2)) if return_lse else y
