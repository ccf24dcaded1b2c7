"""Causal masks, windows and packing, as the range of keys that each query sees."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mlxkernels.core.arrays import Array, HostArray, Namespace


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


def packed_ranges(
    xp: Namespace, window: Window, T: int, offsets: Array, first: Array, keys: Array
) -> Array:
    """[1, T, 2] for packed queries. `first` and `keys` have an entry for each sequence."""
    if hasattr(offsets, "at"):
        sequence = xp.cumsum(xp.zeros(T + 1, xp.int32).at[offsets[1:]].add(1))[:T]
    else:
        sequence = xp.searchsorted(offsets[1:], xp.arange(T), side="right")
    start = offsets[sequence]
    queries = offsets[sequence + 1] - start
    ranges = key_ranges(xp, window, xp.arange(T) - start, queries, first[sequence], keys[sequence])
    return ranges[None]
