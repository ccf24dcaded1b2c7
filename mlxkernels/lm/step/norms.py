"""Fuses a step's RMS norms with the sum before them, or with the RoPE after them.

A model's code is not touched. Each sum and norm is noted as the model builds it. When a later call
completes a pattern, the arrays that the model holds are pointed at the fused kernel's results.
"""

import contextlib
import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.lm.step import edits
from mlxkernels.ops.rowwise import add_norm, norm_rope
from mlxkernels.runtime import plans
from mlxkernels.runtime.call import Call

_HEADS_FIRST = 0, 2, 1, 3
_ROPE_OPTIONS = {"traditional", "base", "scale", "offset", "freqs"}


class _Sum(NamedTuple):
    result: Array
    operands: tuple[Array, Array]


class _Normed(NamedTuple):
    result: Array
    x: Array  # [B, T, H, D]
    weight: Array | None
    eps: float
    has_heads_first: bool = False


class _Copy(NamedTuple):
    """A cache gives a new handle on its offset whenever it is asked."""

    result: Array
    original: Array


class _Turned(NamedTuple):
    """Queries that wait for their keys."""

    result: Array
    normed: _Normed
    options: norm_rope.Options
    offset: Array
    periods: Array | None


def _on_a_kernel(op: AnyOp, inputs: Any, options: Hashable) -> Results | None:
    """None if the op would run as plain MLX ops, which is slower than what the model wrote."""
    try:
        plan = plans.find(Call(op, inputs, options))
    except (TypeError, ValueError):
        return None
    is_on_a_gpu = plan.explain(inputs).backend in ("metal", "metal-sim")
    return plan.run_unprepared(inputs, ()) if is_on_a_gpu else None


class _Notes:
    """How some arrays came about, by their ids. A note keeps its array alive."""

    def __init__(self) -> None:
        self.by_id: dict[int, _Sum | _Normed | _Copy | _Turned] = {}
        self._queries = 0  # the id of the latest result of RoPE

    def add(self, stock: Callable[..., Array], a: Array, b: Any) -> Array:
        result = stock(a, b)
        if type(b) is type(a) and a.ndim == 3 and (a.shape, a.dtype) == (b.shape, b.dtype):
            self.by_id[id(result)] = _Sum(result, (copy.copy(a), copy.copy(b)))
        return result

    def rms_norm(
        self, stock: Callable[..., Array], x: Array, weight: Any, eps: float, **others: Any
    ) -> Array:
        result, note = stock(x, weight, eps, **others), self.by_id.get(id(x))
        if others or result.dtype != x.dtype:
            return result
        if isinstance(note, _Sum):
            inputs = add_norm.Inputs(*note.operands, weight)
            if fused := _on_a_kernel(add_norm.OP, inputs, add_norm.Options(float(eps))):
                edits.repoint(x, fused[0])
                del self.by_id[id(x)]
                return fused[1]
        elif x.ndim == 4:
            self.by_id[id(result)] = _Normed(result, copy.copy(x), copy.copy(weight), float(eps))
        return result

    def transpose(self, stock: Callable[..., Array], x: Array, *axes: Any, **others: Any) -> Array:
        result, note = stock(x, *axes, **others), self.by_id.get(id(x))
        if isinstance(note, _Normed) and not note.has_heads_first and axes == _HEADS_FIRST:
            self.by_id[id(result)] = note._replace(result=result, has_heads_first=True)
        return result

    def copy(self, stock: Callable[..., Array], x: Array) -> Array:
        result = stock(x)
        if x.dtype == namespace("mlx").int32:
            self.by_id[id(result)] = _Copy(result, x)
        return result

    def rope(self, stock: Callable[..., Array], x: Array, dims: int, **given: Any) -> Array:
        result, keys = stock(x, dims, **given), self.by_id.get(id(x))
        offset, periods = given.get("offset"), given.get("freqs")
        if not isinstance(keys, _Normed) or not keys.has_heads_first:
            return result
        if not given.keys() <= _ROPE_OPTIONS or type(offset) is not type(x):
            return result
        if isinstance(copied := self.by_id.get(id(offset)), _Copy):
            offset = copied.original
        settings = given["traditional"], given["base"], given["scale"]
        options = norm_rope.Options(keys.eps, dims, *settings)
        queries = self.by_id.get(self._queries)
        if (
            isinstance(queries, _Turned)
            and queries.options == options
            and queries.offset is offset
            and queries.periods is periods
        ):
            q = queries.normed
            inputs = norm_rope.Inputs(q.x, keys.x, q.weight, keys.weight, offset, periods)
            if fused := _on_a_kernel(norm_rope.OP, inputs, options):
                edits.repoint(queries.result, fused[0])
                del self.by_id[self._queries]
                return fused[1]
        self._queries = id(result)
        self.by_id[id(result)] = _Turned(result, keys, options, offset, periods)
        return result

    def forget(self, edited: int) -> None:
        copies = [i for i, x in self.by_id.items() if type(x) is _Copy and id(x.original) == edited]
        for number in (edited, *copies):
            self.by_id.pop(number, None)
        queries = self.by_id.get(self._queries)
        if isinstance(queries, _Turned) and edited in map(id, (queries.offset, queries.periods)):
            del self.by_id[self._queries]


def fused() -> contextlib.AbstractContextManager[None]:
    mx, notes = namespace("mlx"), _Notes()
    places: list[edits.Interception] = [
        (mx.array, "__add__", notes.add),
        (mx.array, "__copy__", notes.copy),
        (mx.array, "transpose", notes.transpose),
        (mx.fast, "rms_norm", notes.rms_norm),
        (mx.fast, "rope", notes.rope),
    ]
    return edits.intercepted(places, notes.forget)
