"""Scans and derivatives for the shared array forms, in MLX."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._math.blocks import Engine
from mlxkernels._math.sequence import unstack


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    """Over nested tuples of arrays and None."""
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


def _vjp(function: Callable[..., Any], primals: Sequence[Array], cotangents: Any) -> Any:
    return mx.vjp(function, list(primals), list(cotangents))[1]


def _after(arrays: Sequence[Array], others: Sequence[Array]) -> Any:
    return mx.depends(list(arrays), list(others))


ENGINE = Engine(mx, _scan, _vjp, _after, block=256)
# MLX cannot forward-differentiate `depends`. Without it, memory is not bounded.
TRANSFORMABLE = ENGINE._replace(after=lambda arrays, _: arrays)
