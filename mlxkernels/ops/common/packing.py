"""Where the tokens of a batch, or of packed sequences, lie when they are cut into blocks."""

from mlxkernels.core.arrays import Array, Namespace
from mlxkernels.ops.common.sequence import pad_tokens


class Batched:
    """Each block holds the same tokens of every row."""

    def __init__(self, xp: Namespace, B: int, T: int, size: int) -> None:
        self.xp, self.B, self.T, self.size = xp, B, T, size
        self.count = -(-T // size)

    def split(self, x: Array) -> Array:
        """[B, T, ...] to [blocks, B, size, ...]"""
        x = pad_tokens(self.xp, x, self.count * self.size)
        return x.reshape(self.B, self.count, self.size, *x.shape[2:]).swapaxes(0, 1)

    def join(self, x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(self.B, -1, *x.shape[3:])[:, : self.T]

    def live(self, mask: Array | None) -> Array | None:
        """The mask in blocks, false at padding."""
        if mask is None and self.T % self.size == 0:
            return None
        return self.split(self.xp.ones((self.B, self.T), self.xp.bool_) if mask is None else mask)


class Packed:
    """Each sequence starts a new block, so a block holds one sequence and under `size` pads.

    The offsets may be traced, so there are as many blocks as any offsets could need.
    """

    def __init__(self, xp: Namespace, offsets: Array, T: int, size: int) -> None:
        N = offsets.shape[0] - 1
        count = (T + min(N, T) * (size - 1)) // size
        lengths = offsets[1:] - offsets[:-1]
        needed = (lengths + size - 1) // size
        ends = xp.cumsum(needed)
        starts = ends - needed

        def owners(ends: Array, length: int) -> Array:
            marks = xp.zeros(length + 1, xp.int32).at[ends[:-1]].add(1)
            return xp.cumsum(marks[:length])

        block, token = xp.arange(count), xp.arange(T)
        owner, of_token = owners(ends, count), owners(offsets[1:], T)
        source = (offsets[owner] + (block - starts[owner]) * size)[:, None] + xp.arange(size)
        self._real = (source < offsets[owner + 1][:, None])[:, None]
        self._source = xp.minimum(source, T - 1)
        self._slot = starts[of_token] * size + token - offsets[of_token]
        self.empty = lengths == 0
        # For each block: its sequence, and whether it is that sequence's first and last.
        used = block < ends[-1]
        self.edges = (
            owner[:, None],
            used & (block == starts[owner]),
            used & (block == ends[owner] - 1),
        )

    def split(self, x: Array) -> Array:
        return x[0][self._source][:, None]

    def join(self, x: Array) -> Array:
        return x.reshape(-1, *x.shape[3:])[self._slot][None]

    def live(self, mask: Array | None) -> Array:
        return self._real if mask is None else self._real & self.split(mask)
