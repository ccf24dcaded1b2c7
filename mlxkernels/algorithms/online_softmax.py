"""Attention and its gradients in array operations, one block of queries and keys at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlxkernels.algorithms import formats
from mlxkernels.algorithms.attention_inputs import (
    Inputs,
    Options,
    results,
    scale_of,
    sizes_of,
    stores_of,
    whole_ranges,
)
from mlxkernels.algorithms.formats import Store
from mlxkernels.algorithms.key_ranges import Window
from mlxkernels.algorithms.sequence import pad_tokens
from mlxkernels.core.arrays import Array, Namespace
from mlxkernels.core.engine import Engine
from mlxkernels.core.op import AnyOp, Results

_QUERY_BLOCK = 256
_SCORES = 2**21  # about the most in a block
_LOWEST = -3e38  # stands for the greatest of no scores, where -inf would make NaN


class _Blocks:
    """Query blocks are [B * Hk, size * G, D]: a key head's G query heads share its products."""

    def __init__(
        self, xp: Namespace, inputs: Inputs[Array], options: Options, whole: bool = False
    ) -> None:
        self.xp, self.inputs, self.options = xp, inputs, options
        self.sizes = B, Tq, H, _, Hk, _, _, positions = sizes_of(inputs, options)
        self.size = Tq if whole else math.ceil(Tq / math.ceil(Tq / _QUERY_BLOCK))
        most = positions if whole else min(max(_SCORES // (B * H * self.size), 128), 2048)
        self.key_count = -(-positions // most)
        self.count, self.key_size = -(-Tq // self.size), -(-positions // self.key_count)
        self.unsplit_ranges: Array = (
            xp.array(whole_ranges("numpy", options.window, B, Tq, positions))
            if inputs.ranges is None
            else inputs.ranges
        )
        padded = pad_tokens(xp, self.unsplit_ranges, self.count * self.size)
        self.ranges = padded.reshape(B, self.count, self.size, 2).swapaxes(0, 1)
        self.seen: Array | None = None
        if inputs.seen is not None:
            extra = self.count * self.size - Tq, self.key_count * self.key_size - positions
            seen = xp.pad(inputs.seen, [(0, 0), (0, extra[0]), (0, extra[1])])
            by_block = seen.reshape(B, self.count, self.size, self.key_count, self.key_size)
            self.seen = by_block.transpose(1, 3, 0, 2, 4)
        self.q, self.G = self.split(inputs.q), H // Hk
        self.shifts = None if inputs.shifts is None else self.split(inputs.shifts)

    def split(self, x: Array) -> Array:
        """[B, Tq, H, ...] to [blocks, B * Hk, size * G, channels]"""
        B, Hk = self.sizes.B, self.sizes.Hk
        x = pad_tokens(self.xp, x, self.count * self.size).reshape(B, self.count, self.size, Hk, -1)
        return x.transpose(1, 0, 3, 2, 4).reshape(
            self.count, B * Hk, self.size * self.sizes.H // Hk, -1
        )

    def join(self, x: Array, like: Sequence[int], size: int) -> Array:
        """The inverse, for blocks of `size` queries or keys."""
        B, Hk = self.sizes.B, self.sizes.Hk
        x = x.reshape(len(x), B, Hk, size, -1).transpose(1, 0, 3, 2, 4)
        return x.reshape(B, -1, *like[2:])[:, : like[1]]

    def overlaps(self, engine: Engine) -> tuple[Namespace, Array]:
        """Which key blocks each query block sees, and the library of that boolean matrix."""
        xp, ranges = self.xp, self.unsplit_ranges
        if not engine.traces_loops:
            xp, ranges = np, self._widest() if self.options.traced_ranges else np.asarray(ranges)
        ranges = pad_tokens(xp, ranges, self.count * self.size)
        ranges = ranges.reshape(self.sizes.B, self.count, -1, 2)
        first, stop = _hull(xp, ranges, (0, 2))
        starts = xp.arange(self.key_count) * self.key_size
        return xp, (starts < stop[:, None]) & (starts + self.key_size > first[:, None])

    def _widest(self) -> Array:
        """NumPy ranges that hold the real ones, for when those cannot be read."""
        options, sizes = self.options, self.sizes
        window = Window(None, options.window.right if options.ends_in_window else None)
        return whole_ranges("numpy", window, sizes.B, sizes.Tq, sizes.positions)

    def keys(self, j: Any, ranges: Array) -> tuple[Array, Array, Array]:
        """The positions, keys and values of block j. What no query of a row sees becomes zero."""
        xp, table, (B, *_, page_size, _) = self.xp, self.inputs.table, self.sizes
        positions = j * self.key_size + xp.arange(self.key_size)
        first, stop = _hull(xp, ranges, 1)
        used = (first[:, None] <= positions) & (positions < stop[:, None])
        within = xp.where(used, positions, 0)
        pages = (
            xp.arange(B)[:, None]
            if table is None
            else xp.take_along_axis(table, within // page_size, axis=1)
        )
        slots, heads = (within % page_size)[:, None], xp.arange(self.sizes.Hk)[:, None]
        index = pages[:, None], *((heads, slots) if self.options.heads_first else (slots, heads))

        def rows(store: Store) -> Array:
            taken = Store._make(None if x is None else x[index] for x in store)
            x = xp.where(used[:, None, :, None], formats.decode(xp, taken, self.options.form), 0.0)
            return x.reshape(-1, *x.shape[2:])

        k, v = map(rows, stores_of(self.inputs))
        return positions, k, v

    def scores(
        self, i: Any, j: Any, q: Array, k: Array, positions: Array, ranges: Array
    ) -> tuple[Array, Any]:
        """Those of blocks i and j, with -inf where masked, and their slope by the raw products."""
        xp, scale, cap = self.xp, scale_of(self.options), self.options.softcap
        scores, slope = q.astype(xp.float32) @ k.swapaxes(1, 2) * scale, scale
        if cap:
            shifted = scores if self.shifts is None else scores + self.shifts[i]
            squashed = xp.tanh(shifted / cap)
            scores, slope = cap * squashed, scale * (1 - squashed * squashed)
        seen = (ranges[..., :1] <= positions) & (positions < ranges[..., 1:])
        if self.seen is not None:
            seen = seen & self.seen[i, j]
        by_token = scores.reshape(self.sizes.B, -1, self.size, self.G, self.key_size)
        return xp.where(seen[:, None, :, None], by_token, -math.inf).reshape(scores.shape), slope

    def start(self) -> tuple[Array, ...]:
        """The running greatest score, sum of weights and weighted sum."""
        xp, rows = self.xp, self.q.shape[1:3]
        zeros = xp.zeros((*rows, 1), xp.float32)
        return zeros + _LOWEST, zeros, xp.zeros((*rows, self.sizes.Dv), xp.float32)

    def absorb(
        self, i: Any, j: Any, q: Array, ranges: Array, running: Sequence[Array]
    ) -> tuple[Array, ...]:
        xp, (top, total, y) = self.xp, running
        positions, k, v = self.keys(j, ranges)
        scores, _ = self.scores(i, j, q, k, positions, ranges)
        new_top = xp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, kept = xp.exp(scores - new_top), xp.exp(top - new_top)
        return new_top, total * kept + weights.sum(axis=-1, keepdims=True), y * kept + weights @ v

    def finish(self, running: Sequence[Array]) -> tuple[Array, Array]:
        xp, (top, total, y) = self.xp, running
        safe = xp.where(total == 0, 1.0, total)
        return y / safe, xp.where(total == 0, -math.inf, top + xp.log(safe))

    def outputs(self, y: Array, lse: Array) -> tuple[Array, Array]:
        pairs = zip((y.astype(self.q.dtype), lse), results(self.inputs, self.options), strict=True)
        y, lse = (self.join(x, spec.shape, self.size) for x, spec in pairs)
        return y, lse


def _hull(xp: Namespace, ranges: Array, axis: Any) -> tuple[Array, Array]:
    first, stop = ranges[..., 0], ranges[..., 1]
    some = first < stop
    return xp.where(some, first, 2**31 - 1).min(axis=axis), xp.where(some, stop, 0).max(axis=axis)


def _bounds(xp: Namespace, overlaps: Array) -> tuple[Array, Array]:
    """For each row, its first true column and the one after its last."""
    index = xp.arange(overlaps.shape[1])
    return xp.where(overlaps, index, len(index)).min(axis=1), xp.where(overlaps, index + 1, 0).max(
        axis=1
    )


def directly(xp: Namespace, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    """Attention as one block, for tiny calls."""
    blocks = _Blocks(xp, inputs, options, whole=True)
    y, lse = blocks.finish(blocks.absorb(0, 0, blocks.q[0], blocks.ranges[0], blocks.start()))
    return blocks.outputs(y[None], lse[None])


def blockwise(
    engine: Engine, op: AnyOp, inputs: Inputs[Array], options: Options, cotangents: Results
) -> Results:
    """The results, or with cotangents the gradients of q and of dense k and v."""
    xp, blocks = engine.xp, _Blocks(engine.xp, inputs, options)
    library, overlaps = blocks.overlaps(engine)

    def sweep(
        overlaps: Array,
        start: Sequence[Array],
        body: Callable[..., Any],
        finish: Callable[..., Any],
    ) -> Sequence[Array]:
        """For each row of `overlaps`, folds `body` over its columns."""
        first, stop = _bounds(library, overlaps)

        def row(i: Any, earlier: Sequence[Array]) -> Sequence[Array]:
            running = tuple(engine.after(start, earlier))
            return finish(engine.fold(first[i], stop[i], lambda j, x: body(i, j, x), running))

        return engine.each(row, len(overlaps))

    def queries(i: Any, running: Sequence[Array]) -> Sequence[Array]:
        """All of a block's work depends on these, so a lazy library takes one block at a time."""
        return engine.after([blocks.q[i], blocks.ranges[i]], running)

    def forward(i: Any, j: Any, running: Sequence[Array]) -> tuple[Array, ...]:
        q, ranges = queries(i, running)
        return blocks.absorb(i, j, q, ranges, running)

    def finish(running: Sequence[Array]) -> tuple[Array, Array]:
        y, lse = blocks.finish(running)
        return y if cotangents else y.astype(inputs.q.dtype), lse

    y, lse = sweep(overlaps, blocks.start(), forward, finish)
    if not cotangents:
        return blocks.outputs(y, lse)

    dy, d_lse = (blocks.split(x.astype(xp.float32)) for x in cotangents)
    shift, lse = d_lse - (dy * y).sum(axis=-1, keepdims=True), xp.maximum(lse, _LOWEST)

    def pair(i: Any, j: Any, running: Sequence[Array]) -> tuple[Array, ...]:
        """q, k, the weights, and the gradient of the raw products."""
        q, ranges = queries(i, running)
        positions, k, v = blocks.keys(j, ranges)
        scores, slope = blocks.scores(i, j, q, k, positions, ranges)
        weights = xp.exp(scores - lse[i])
        return (
            q.astype(xp.float32),
            k,
            weights,
            weights * (dy[i] @ v.swapaxes(1, 2) + shift[i]) * slope,
        )

    def for_queries(i: Any, j: Any, running: Sequence[Array]) -> tuple[Array, ...]:
        _, k, _, d_raw = pair(i, j, running)
        return (running[0] + d_raw @ k,)

    def for_keys(j: Any, i: Any, running: Sequence[Array]) -> tuple[Array, ...]:
        q, _, weights, d_raw = pair(i, j, running)
        return running[0] + d_raw.swapaxes(1, 2) @ q, running[1] + weights.swapaxes(1, 2) @ dy[i]

    (dq,) = sweep(overlaps, [xp.zeros(blocks.q.shape[1:], xp.float32)], for_queries, tuple)
    zeros = [
        xp.zeros((blocks.q.shape[1], blocks.key_size, x.shape[3]), xp.float32)
        for x in (inputs.k, inputs.v)
    ]
    dk, dv = sweep(overlaps.T, zeros, for_keys, tuple)
    parts = zip(
        (dq, dk, dv),
        (inputs.q, inputs.k, inputs.v),
        (blocks.size, blocks.key_size, blocks.key_size),
        strict=True,
    )
    return tuple(blocks.join(d, x.shape, size).astype(x.dtype) for d, x, size in parts)
