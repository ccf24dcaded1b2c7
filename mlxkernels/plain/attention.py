"""Attention in MLX ops."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxkernels import _arrays
from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math import attention, online_softmax
from mlxkernels.plain.engine import ENGINE, TRANSFORMABLE


def run(call: Call, variant: str) -> tuple[Array, ...]:
    if variant == "fused" and (results := attention.fused(mx, call.inputs, call.options)):
        return results
    after = (TRANSFORMABLE if variant == "transformable" else ENGINE).after
    done: Sequence[Array] = []  # the latest row of blocks, which the next one waits for

    def fold(first: int, stop: int, body: Callable[..., Any], running: Sequence[Array]) -> Any:
        running = after(running, done) if done else running
        for index in range(first, stop):
            running = body(index, running)
        return running

    def each(function: Callable[[int], Sequence[Array]], count: int) -> list[Array]:
        nonlocal done
        rows = [done := function(index) for index in range(count)]
        return [mx.stack(list(parts)) for parts in zip(*rows, strict=True)]

    def known(x: Array) -> tuple[Any, Array | None]:
        return np, None if _arrays.is_traced("mlx", [x]) else np.asarray(x)

    loops = online_softmax.Loops(mx, each, fold, after, known)
    return online_softmax.run(loops, call.inputs, call.options, call.cotangents)
