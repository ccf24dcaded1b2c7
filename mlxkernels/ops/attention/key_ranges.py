"""Causal masks, windows, packing and padding, as the range of keys that each query sees."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mlxkernels.core.arrays import Array, ArrayT, HostArray, Namespace


class Window(NamedTuple):
    """Keys on either side of a query's own position. None is no limit."""

    left: int | None = None
    right: int | None = None


def key_ranges(
    xp: Namespace, window: Window, index: Array, queries: Array, first: Array, keys: Array
) -> Array:
    """For query `index` of `queries`, whose `keys` start at position `first`. They broadcast.

    The last query is level with the last key. An index past the last query sees nothing.
    """
    position = index + (keys - queries)
    start = 0 * position if window.left is None else xp.maximum(position - window.left, 0)
    stop = keys if window.right is None else xp.minimum(position + window.right + 1, keys)
    stop = xp.where(index < queries, xp.maximum(stop, start), start)
    return xp.stack([first + start, first + stop], axis=-1).astype(xp.int32)


def batch_ranges(
    window: Window, Tq: int, queries: npt.ArrayLike, keys: npt.ArrayLike, first: npt.ArrayLike = 0
) -> HostArray:
    """[B, Tq, 2], from each row's counts of queries and keys, and its first key."""
    queries, first, keys = (np.array(x, int).reshape(-1, 1) for x in (queries, first, keys))
    return np.asarray(key_ranges(np, window, np.arange(Tq), queries, first, keys))


def as_index(xp: Namespace, x: Array) -> Array:
    """Marks an array that only selects. `mx.checkpoint` would otherwise look for its gradient."""
    return xp.stop_gradient(x) if hasattr(xp, "stop_gradient") else x


def sequence_of_tokens(xp: Namespace, offsets: Array, T: int) -> Array:
    """[T]: the packed sequence to which each token belongs."""
    offsets = as_index(xp, offsets)
    if hasattr(offsets, "at"):
        return xp.cumsum(xp.zeros(T + 1, xp.int32).at[offsets[1:]].add(1))[:T]
    return xp.searchsorted(offsets[1:], xp.arange(T), side="right")


def packed_ranges(
    xp: Namespace, window: Window, T: int, offsets: Array, first: Array, keys: Array
) -> Array:
    """[1, T, 2] for packed queries. `first` and `keys` have an entry for each sequence."""
    sequence = sequence_of_tokens(xp, offsets, T)
    start = offsets[sequence]
    queries = offsets[sequence + 1] - start
    ranges = key_ranges(xp, window, xp.arange(T) - start, queries, first[sequence], keys[sequence])
    return ranges[None]


class ClosedUp:
    """Moves the tokens that a `[B, T]` mask keeps to the front of their rows, in their order.

    What was a range of positions with holes is then a plain range. No value is read.
    """

    def __init__(self, xp: Namespace, mask: Array) -> None:
        mask = as_index(xp, mask)
        self._xp, self._mask, T = xp, mask, mask.shape[1]
        kept = xp.cumsum(mask.astype(xp.int32), axis=1).astype(xp.int32)
        self._kept_before = xp.pad(kept, [(0, 0), (1, 0)])
        # No two tokens have the same rank, so the sort need not be stable.
        ranks = xp.arange(T) + xp.where(mask, 0, T)
        self._order = xp.argsort(ranks, axis=1) if mask.size else kept

    def tokens(self, x: ArrayT) -> ArrayT:
        """`x`, `[B, T, ...]`, closed up. Zeros fill each row, whatever its masked tokens held."""
        return self._taken(self._without_masked(x), self._order)

    def restored(self, x: ArrayT) -> ArrayT:
        """Puts closed-up tokens back in their places, with zeros at the masked ones."""
        return self._without_masked(self._taken(x, self._kept_before[:, :-1]))

    def positions(self, positions: Array) -> Array:
        """Where these edges between tokens, `[B or 1, ...]` from 0 to T, lie after closing up."""
        xp, B = self._xp, len(self._mask)
        edges = xp.broadcast_to(as_index(xp, positions), (B, *positions.shape[1:]))
        if not edges.size:
            return edges
        moved = xp.take_along_axis(self._kept_before, edges.reshape(B, -1), axis=1)
        return moved.reshape(edges.shape)

    def _without_masked(self, x: ArrayT) -> ArrayT:
        return self._xp.where(_by_token(self._mask, x), x, self._xp.zeros((), x.dtype))

    def _taken(self, x: ArrayT, index: Array) -> ArrayT:
        xp = self._xp
        if not x.size:
            return x
        if xp.__name__ == "jax.numpy":  # only this form keeps an array's sharding
            return xp.take_along_axis(x, _by_token(index, x), axis=1)
        return x[xp.arange(len(x))[:, None], index]  # copies whole tokens, not single numbers


def _by_token(values: Array, x: Array) -> Array:
    """`[B, T]` values, in a shape that broadcasts against `x`."""
    return values.reshape(*values.shape, *[1] * (x.ndim - 2))
