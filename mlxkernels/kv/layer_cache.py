"""The cache of `mk.nn.Attention`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, HostArray
from mlxkernels.kv.cache import KVCache


class AttentionCache:
    """A `KVCache` that learns its batch size from the first tokens. Its rows hold no padding.

    It has the members with which mlx-lm and `mk.lm.rollback` evaluate and trim a list of caches.
    """

    def __init__(self, kv_heads: int, head_dim: int, **options: Any) -> None:
        self._sizes, self._options = (kv_heads, head_dim), options
        self.pages = KVCache(0, kv_heads, head_dim, **options)  # checks the options now

    def append(self, k: Array, v: Array, lengths: Sequence[int] | None) -> None:
        pages = self.pages if self.lengths else KVCache(len(k), *self._sizes, **self._options)
        pages.append(k, v, lengths=lengths)
        self.pages = pages

    @property
    def lengths(self) -> list[int]:
        """The tokens in each row. There are no rows before the first call."""
        return self.pages.lengths

    @property
    def nbytes(self) -> int:
        return self.pages.nbytes

    @property
    def state(self) -> list[Array]:
        """The arrays to evaluate between the steps of a long prefill."""
        return list(self.pages._pool.arrays)

    def size(self) -> int:
        return max(self.lengths, default=0)

    def empty(self) -> bool:
        return not self.size()

    def is_trimmable(self) -> bool:
        return True

    def trim(self, n: int) -> int:
        """Forgets up to `n` tokens of every row, and says how many the longest one lost."""
        n = min(n, self.size())
        self.pages.trim([min(n, length) for length in self.lengths])
        return n

    def trim_rows(self, counts: HostArray) -> None:
        if self.lengths:
            self.pages.trim(np.broadcast_to(counts, len(self.lengths)))

    def filter(self, rows: Sequence[int] | Array) -> None:
        """Keeps these rows, which may repeat."""
        if self.lengths:
            self.pages = self.pages.fork(rows)
