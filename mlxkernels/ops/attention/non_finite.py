"""Keeps a NaN or an infinity in attention away from the queries and keys that do not see it.

A hidden key has a weight of zero, but zero times NaN is NaN. So a product takes only the finite
entries of its operand, and its result then gets NaN wherever one of the others is seen.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from mlxkernels.core.arrays import Array, Namespace
from mlxkernels.core.engine import Arrays, Engine
from mlxkernels.ops.attention.key_ranges import as_index


def split_off(xp: Namespace, x: Array) -> tuple[Array, Array]:
    """`x` with zeros for its entries that are not finite, and flags that mark those."""
    finite = as_index(xp, xp.abs(x) < math.inf)
    return xp.where(finite, x, 0.0), xp.logical_not(finite)


def with_nans(xp: Namespace, x: Array, flags: Array) -> Array:
    """`x`, `[B, T, H, C]`, with NaN where the flags of its key head, `[B, T, Hk, C]`, are set."""
    by_key_head = x.reshape(*flags.shape[:3], -1, x.shape[3])
    return xp.where(flags[:, :, :, None], math.nan, by_key_head).reshape(x.shape)


def spoil(engine: Engine, x: Array, flags: Array, reach: Callable[[Array], Array]) -> Array:
    """`with_nans` for `reach(flags)`. A library that can skip a loop does so if no flag is set."""
    xp = engine.xp
    if not engine.traces_loops:
        return with_nans(xp, x, reach(flags))

    def apply(turn: Array, running: Arrays) -> Arrays:
        # Flags that stayed as they are would let XLA move the work on them out of the loop.
        return with_nans(xp, running[0], reach(running[1])), xp.zeros_like(running[1])

    return engine.fold(0, xp.any(flags).astype(xp.int32), apply, (x, flags))[0]


class Visibility(NamedTuple):
    """Which keys each query sees. Flags are `[B, tokens, Hk, C]`, and keep their channels."""

    xp: Namespace
    ranges: Array  # [B, Tq, 2], which may reach past the keys
    seen: Array | None  # [B, Tq, Tk]: false hides a key within the range
    Tk: int

    def matrix(self) -> Array:
        """[B, Tq, Tk]"""
        positions = self.xp.arange(self.Tk)
        within = (self.ranges[..., :1] <= positions) & (positions < self.ranges[..., 1:])
        return within if self.seen is None else within & self.seen

    def sees_any(self) -> Array:
        """[B, Tq]"""
        if self.seen is not None:
            return self.xp.any(self.matrix(), axis=2)
        return self.ranges[..., 0] < self.ranges[..., 1]

    def queries_that_see(self, flags: Array) -> Array:
        """For each query, whether one of its keys has a flag."""
        if self.seen is not None:
            return self._through(self.matrix(), flags)
        xp, (rows, first, stop) = self.xp, self._indices()
        padded = xp.pad(flags, [(0, 0), (1, 0), (0, 0), (0, 0)])
        flags_before = xp.cumsum(padded.astype(xp.int32), axis=1)
        return flags_before[rows, stop] > flags_before[rows, first]

    def keys_seen_by(self, flags: Array) -> Array:
        """For each key, whether a query that sees it has a flag."""
        if self.seen is not None:
            return self._through(self.matrix().swapaxes(1, 2), flags)
        xp, (rows, first, stop) = self.xp, self._indices()
        counts = flags.astype(xp.int32)
        steps = xp.zeros((len(flags), self.Tk + 1, *flags.shape[2:]), xp.int32)
        steps = steps.at[rows, first].add(counts).at[rows, stop].add(-counts)
        return xp.cumsum(steps, axis=1)[:, :-1] > 0

    def _indices(self) -> tuple[Array, Array, Array]:
        """Each query's batch row, its first key, and the one after its last."""
        xp = self.xp
        ranges = as_index(xp, xp.clip(self.ranges, 0, self.Tk))
        return xp.arange(len(ranges))[:, None], ranges[..., 0], ranges[..., 1]

    def _through(self, matrix: Array, flags: Array) -> Array:
        float32 = self.xp.float32
        counts = matrix.astype(float32) @ flags.reshape(*flags.shape[:2], -1).astype(float32)
        return counts.reshape(*matrix.shape[:2], *flags.shape[2:]) > 0
