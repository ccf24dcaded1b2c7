"""Scans and derivatives for the shared array forms, in MLX."""

import operator
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxkernels.core.engine import Arrays, Engine
from mlxkernels.ops.common.sequence import unstack


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    """Applies `function` to the arrays in nested tuples, and leaves None as it is."""
    first = trees[0]
    if not isinstance(first, tuple):
        return None if first is None else function(*trees)
    mapped = [_map(function, *branches) for branches in zip(*trees, strict=True)]
    return getattr(type(first), "_make", tuple)(mapped)


def _scan(step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> tuple[Any, Any]:
    pieces = _map(lambda x: unstack(mx, x, 0), xs)
    first = pieces
    while isinstance(first, tuple):
        first = first[0]
    ys = [None] * len(first)
    for i in range(len(ys))[:: -1 if reverse else 1]:
        carry, ys[i] = step(carry, _map(operator.itemgetter(i), pieces))
    return carry, _map(lambda *parts: mx.stack(list(parts)), *ys)


def _fold(first: int, stop: int, body: Callable[[int, Arrays], Arrays], running: Arrays) -> Arrays:
    for index in range(first, stop):
        running = body(index, running)
    return running


def _each(function: Callable[[int, Arrays], Arrays], count: int) -> Arrays:
    rows: list[Arrays] = []
    for index in range(count):
        rows.append(function(index, rows[-1] if rows else ()))
    return [mx.stack(list(parts)) for parts in zip(*rows, strict=True)]


def _vjp(function: Callable[..., Arrays], primals: Any, cotangents: Any) -> Arrays:
    return mx.vjp(function, list(primals), list(cotangents))[1]


def _after(arrays: Any, others: Any) -> Arrays:
    return mx.depends(list(arrays), list(others)) if others else arrays


ENGINE = Engine(mx, _scan, _fold, _each, _vjp, _after, traces_loops=False, block=256)
# MLX cannot forward-differentiate `depends`. Without it, memory is not bounded.
TRANSFORMABLE = ENGINE._replace(after=lambda arrays, _: arrays)
