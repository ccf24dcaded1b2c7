"""Attention and its gradients in array operations, a block at a time, and attention in float64."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace
from mlxkernels.core.engine import Engine
from mlxkernels.core.op import AnyOp, Results
from mlxkernels.ops.attention.inputs import (
    Inputs,
    Options,
    results,
    scale_of,
    sizes_of,
    stores_of,
    whole_ranges,
)
from mlxkernels.ops.attention.key_ranges import Window
from mlxkernels.ops.attention.non_finite import Visibility, split_off, spoil
from mlxkernels.ops.common.sequence import pad_tokens
from mlxkernels.ops.kv_quantize import formats
from mlxkernels.ops.kv_quantize.formats import Store

_QUERY_BLOCK = 256
_SCORES = 2**21  # about the most in a block
# Stands for the greatest of no scores, where -inf would make NaN.
_LOWEST = float(np.finfo(np.float32).min)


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
        self.bias: Array | None = None
        if inputs.bias is not None:
            spare = self.key_count * self.key_size - positions
            bias = self.split(xp.pad(inputs.bias, [(0, 0)] * 3 + [(0, spare)]))
            by_block = bias.reshape(*bias.shape[:3], self.key_count, self.key_size)
            self.bias = by_block.transpose(0, 3, 1, 2, 4)
        self.visibility = Visibility(xp, self.unsplit_ranges, inputs.seen, positions)
        self.sees_any = self.split(
            xp.broadcast_to(self.visibility.sees_any()[..., None], (B, Tq, H))
        )

    def split(self, x: Array) -> Array:
        """[B, Tq, H, ...] to [blocks, B * Hk, size * G, channels]"""
        B, Hk = self.sizes.B, self.sizes.Hk
        x = pad_tokens(self.xp, x, self.count * self.size).reshape(B, self.count, self.size, Hk, -1)
        return x.transpose(1, 0, 3, 2, 4).reshape(
            self.count, B * Hk, self.size * self.sizes.H // Hk, -1
        )

    def split_keys(self, x: Array) -> Array:
        """[B, Tk, Hk, D] to [key blocks, B * Hk, key_size, D]"""
        x = pad_tokens(self.xp, x, self.key_count * self.key_size)
        x = x.reshape(len(x), self.key_count, self.key_size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)
        return x.reshape(self.key_count, -1, *x.shape[3:])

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

    def keys(self, j: Any, ranges: Array) -> tuple[Array, Array]:
        """The keys and values of block j. What no query of a row sees becomes zero."""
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
        return k, v

    def visibility_of(self, i: Any, j: Any, ranges: Array) -> Visibility:
        """That of key block j to query block i."""
        seen = None if self.seen is None else self.seen[i, j]
        return Visibility(self.xp, ranges - j * self.key_size, seen, self.key_size)

    def scores(self, i: Any, q: Array, k: Array) -> tuple[Array, Array | None]:
        """Those of query block i, with none hidden yet, and the slope of the softcap."""
        xp, cap = self.xp, self.options.softcap
        scores = q.astype(xp.float32) @ k.swapaxes(1, 2) * scale_of(self.options)
        if not cap:
            return scores, None
        shifted = scores if self.shifts is None else scores + self.shifts[i]
        squashed = xp.tanh(shifted / cap)
        return cap * squashed, 1 - squashed * squashed

    def masked(self, x: Array, seen: Array, hidden: float) -> Array:
        """`x` has an entry for each row and key, and `seen` one for each query token and key."""
        return self.xp.where(seen[:, None, :, None], self._by_token(x), hidden).reshape(x.shape)

    def _by_token(self, x: Array) -> Array:
        return x.reshape(self.sizes.B, self.sizes.Hk, self.size, self.G, -1)

    def start(self) -> tuple[Array, ...]:
        """The running greatest score, sum of weights and weighted sum."""
        xp, rows = self.xp, self.q.shape[1:3]
        zeros = xp.zeros((*rows, 1), xp.float32)
        return zeros + _LOWEST, zeros, xp.zeros((*rows, self.sizes.Dv), xp.float32)

    def absorb(
        self, i: Any, j: Any, q: Array, ranges: Array, running: Sequence[Array], guarded: bool
    ) -> tuple[Array, ...]:
        """Unless it is `guarded`, a value that is not finite reaches every query of the block."""
        xp, (top, total, y) = self.xp, running
        (k, v), visibility = self.keys(j, ranges), self.visibility_of(i, j, ranges)
        scores = self.scores(i, q, k)[0]
        if self.bias is not None:
            scores = scores + self.bias[i, j]
        scores = self.masked(scores, visibility.matrix(), -math.inf)
        new_top = xp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, kept = xp.exp(scores - new_top), xp.exp(top - new_top)
        added = self._guarded_product(weights, v, visibility) if guarded else weights @ v
        return new_top, total * kept + weights.sum(axis=-1, keepdims=True), y * kept + added

    def _guarded_product(self, weights: Array, v: Array, visibility: Visibility) -> Array:
        v, flags = split_off(self.xp, v)
        by_key = flags.reshape(self.sizes.B, -1, *v.shape[1:]).swapaxes(1, 2)
        spoilt = visibility.queries_that_see(by_key).swapaxes(1, 2)[:, :, :, None]
        product = weights @ v
        return self.xp.where(spoilt, math.nan, self._by_token(product)).reshape(product.shape)

    def finish(self, i: Any, running: Sequence[Array]) -> tuple[Array, Array]:
        """A query that sees no key gives zero. One whose scores are all -inf has no softmax."""
        xp, (top, total, y), sees_any = self.xp, running, self.sees_any[i]
        total = xp.where(sees_any, xp.where(total == 0, math.nan, total), 1.0)
        return y / total, xp.where(sees_any, top + xp.log(total), -math.inf)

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


def _all_see_alike(inputs: Inputs[Array], options: Options) -> bool:
    """Whether a row's queries all see the same keys, so that a block holds none that is hidden."""
    is_unlimited = inputs.ranges is None and options.window == Window()
    return inputs.seen is None and (inputs.q.shape[1] == 1 or is_unlimited)


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    """Attention as one block, for tiny calls."""
    blocks, guarded = _Blocks(xp, inputs, options, whole=True), not _all_see_alike(inputs, options)
    running = blocks.absorb(0, 0, blocks.q[0], blocks.ranges[0], blocks.start(), guarded)
    y, lse = blocks.finish(0, running)
    return blocks.outputs(y[None], lse[None])


class _Sweeps:
    """The loops over all pairs of blocks in which a query sees a key."""

    def __init__(self, engine: Engine, inputs: Inputs[Array], options: Options) -> None:
        self.engine, self.blocks = engine, _Blocks(engine.xp, inputs, options)
        self.library, self.overlaps = self.blocks.overlaps(engine)

    def sweep(
        self, overlaps: Array, start: Sequence[Array], row: Callable[..., Sequence[Array]]
    ) -> Sequence[Array]:
        """Calls `row` with each row of `overlaps`, the bounds of its columns, and `start`."""
        first, stop = _bounds(self.library, overlaps)

        def one_row(i: Any, earlier: Sequence[Array]) -> Sequence[Array]:
            return row(i, first[i], stop[i], tuple(self.engine.after(start, earlier)))

        return self.engine.each(one_row, len(overlaps))

    def sums(
        self, overlaps: Array, shapes: Sequence[Sequence[int]], add: Callable[..., Sequence[Array]]
    ) -> Sequence[Array]:
        """For each row of `overlaps`, folds `add` over its columns, starting from zeros."""
        xp = self.engine.xp

        def row(i: Any, first: Any, stop: Any, zeros: Sequence[Array]) -> Sequence[Array]:
            return self.engine.fold(first, stop, functools.partial(add, i), zeros)

        return self.sweep(overlaps, [xp.zeros(shape, xp.float32) for shape in shapes], row)

    def queries(self, i: Any, running: Sequence[Array]) -> Sequence[Array]:
        """All of a block's work depends on these, so a lazy library takes one block at a time."""
        return self.engine.after([self.blocks.q[i], self.blocks.ranges[i]], running)

    def forward(self, dtype: Any, guarded: bool) -> Sequence[Array]:
        """The blocks of the output, in `dtype`, and those of the log-sum-exp."""
        engine, blocks, xp = self.engine, self.blocks, self.engine.xp

        def absorb(guarded: bool, i: Any, j: Any, running: Sequence[Array]) -> Sequence[Array]:
            q, ranges = self.queries(i, running)
            return blocks.absorb(i, j, q, ranges, running, guarded)

        def row(i: Any, first: Any, stop: Any, start: Sequence[Array]) -> Sequence[Array]:
            plainly, carefully = (functools.partial(absorb, x, i) for x in (False, True))
            if guarded and engine.traces_loops:
                # Such a loop can be skipped, so the guard costs nothing until a sum is not finite.
                running = engine.fold(first, stop, plainly, start)
                is_finite = xp.isfinite(running[2]).all()
                kept = tuple(xp.where(is_finite, *x) for x in zip(running, start, strict=True))
                running = engine.fold(xp.where(is_finite, stop, first), stop, carefully, kept)
            else:
                running = engine.fold(first, stop, carefully if guarded else plainly, start)
            y, lse = blocks.finish(i, running)
            return y.astype(dtype), lse

        return self.sweep(self.overlaps, blocks.start(), row)


def blockwise(
    engine: Engine, op: AnyOp, inputs: Inputs[Array], options: Options, cotangents: Results
) -> Results:
    """The results, or with cotangents the gradients of q and of dense k and v."""
    if cotangents:
        return _gradients(engine, inputs, options, cotangents)
    xp, guarded = engine.xp, not _all_see_alike(inputs, options)
    is_dense = inputs.table is None and not options.heads_first and not options.form.bits
    flags = None
    if guarded and is_dense and not engine.traces_loops:
        # It is cheaper to guard the values once than in every pair of blocks.
        v, flags = split_off(xp, inputs.v)
        inputs, guarded = inputs._replace(v=v), False
    sweeps = _Sweeps(engine, inputs, options)
    y, lse = sweeps.blocks.outputs(*sweeps.forward(inputs.q.dtype, guarded))
    if flags is not None:
        y = spoil(engine, y, flags, sweeps.blocks.visibility.queries_that_see)
    return y, lse


def _gradients(
    engine: Engine, inputs: Inputs[Array], options: Options, cotangents: Results
) -> Results:
    """Scores come from q and k as they are. Every sum over keys or queries takes finite parts."""
    xp, (B, Tq, _, D, Hk, Dv, _, _) = engine.xp, sizes_of(inputs, options)
    finite_v, v_flags = split_off(xp, inputs.v)
    sweeps = _Sweeps(engine, inputs._replace(v=finite_v), options)
    blocks, visibility = sweeps.blocks, sweeps.blocks.visibility
    y, lse = sweeps.forward(xp.float32, guarded=False)

    # The values that `y` lacks would have spoilt the shift of every query that sees one.
    v_flags = xp.any(v_flags, axis=3, keepdims=True)
    d_lse = spoil(engine, cotangents[1][..., None], v_flags, visibility.queries_that_see)
    dy, d_lse = (blocks.split(x.astype(xp.float32)) for x in (cotangents[0], d_lse))
    shift = d_lse - (dy * y).sum(axis=-1, keepdims=True)

    def keys_seen_by(flags: Array) -> Array:
        """For flags in the blocks of the queries."""
        by_head = xp.any(flags.reshape(blocks.count, B * Hk, blocks.size, blocks.G, -1), axis=3)
        return visibility.keys_seen_by(
            blocks.join(by_head, (B, Tq, Hk, flags.shape[3]), blocks.size)
        )

    finite_k, k_flags = split_off(xp, inputs.k)
    finite_k = blocks.split_keys(finite_k.astype(xp.float32))
    finite_dy, dy_flags = split_off(xp, dy)
    finite_q, q_flags = split_off(xp, blocks.q)
    finite_q = finite_q.astype(xp.float32)

    def pair(i: Any, j: Any, running: Sequence[Array]) -> tuple[Array, Array]:
        """The weights and the gradient of the scaled products, with zeros where a key is hidden."""
        q, ranges = sweeps.queries(i, running)
        (k, v), seen = blocks.keys(j, ranges), blocks.visibility_of(i, j, ranges).matrix()
        scores, slope = blocks.scores(i, q, k)
        weights = xp.exp(blocks.masked(scores - lse[i], seen, -math.inf))
        d_scores = weights * (finite_dy[i] @ v.swapaxes(1, 2) + shift[i])
        return weights, blocks.masked(d_scores if slope is None else d_scores * slope, seen, 0.0)

    def for_queries(i: Any, j: Any, running: Sequence[Array]) -> tuple[Array]:
        _, d_scores = pair(i, j, running)
        return (running[0] + d_scores @ finite_k[j],)

    def for_keys(j: Any, i: Any, running: Sequence[Array]) -> tuple[Array, Array]:
        weights, d_scores = pair(i, j, running)
        dk = running[0] + d_scores.swapaxes(1, 2) @ finite_q[i]
        return dk, running[1] + weights.swapaxes(1, 2) @ finite_dy[i]

    (dq,) = sweeps.sums(sweeps.overlaps, [blocks.q.shape[1:]], for_queries)
    shapes = [(B * Hk, blocks.key_size, width) for width in (D, Dv)]
    dk, dv = sweeps.sums(sweeps.overlaps.T, shapes, for_keys)

    def joined(gradient: Array, like: Array, size: int) -> Array:
        return blocks.join(gradient, like.shape, size).astype(like.dtype)

    dq = joined(dq * scale_of(options), inputs.q, blocks.size)
    dk = joined(dk * scale_of(options), inputs.k, blocks.key_size)
    dv = joined(dv, inputs.v, blocks.key_size)
    if options.softcap:  # without one, such a query has spoilt all its weights already
        dk = spoil(engine, dk, q_flags, keys_seen_by)
    dq = spoil(engine, dq, k_flags, visibility.queries_that_see)
    return dq, dk, spoil(engine, dv, dy_flags, keys_seen_by)


def reference(inputs: Inputs[HostArray], options: Options) -> tuple[HostArray, HostArray]:
    """Causal attention and its log-sum-exp, for scores of a moderate size."""
    q = inputs.q
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (inputs.k, inputs.v))
    seen = np.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1])[:, None]
    weights = seen * np.exp(np.einsum("bihd,bjhd->bihj", q, k) * q.shape[3] ** -0.5)
    totals = weights.sum(axis=3)
    return np.einsum("bihj,bjhd->bihd", weights / totals[..., None], v), np.log(totals)
