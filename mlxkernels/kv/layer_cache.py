"""The cache of `mk.nn.Attention`, on which the paged layers of mlx-lm's models are built."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, HostArray
from mlxkernels.kv.cache import KVCache


class AttentionCache:
    """A `KVCache` that learns its shape from the first tokens. Its rows hold no padding.

    It has the members with which mlx-lm and `mk.lm.rollback` evaluate and trim a list of caches.
    """

    def __init__(self, options: dict[str, Any], rows: int = 1) -> None:
        self._options, self._rows = options, rows  # until the first keys tell the shape
        self._cache: KVCache | None = None

    def append(self, k: Array, v: Array, lengths: Sequence[int] | None) -> None:
        """`k` and `v` are `[B, T, Hk, D]`. They give the sizes that the options leave out."""
        B, _, Hk, D = k.shape
        cache = self._cache
        if cache is None or not cache.lengths:
            sizes: dict[str, Any] = {"kv_heads": Hk, "head_dim": D}
            cache = KVCache(B, **sizes | self._options)
        cache.append(k, v, lengths=lengths)
        self._cache = cache

    @property
    def pages(self) -> KVCache:
        assert self._cache is not None
        return self._cache

    @property
    def lengths(self) -> list[int]:
        """The tokens in each row."""
        return [0] * self._rows if self._cache is None else self._cache.lengths

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes if self._cache else 0

    @property
    def state(self) -> list[Any]:
        """The arrays to evaluate between the steps of a long prefill."""
        return list(self._cache._pool.arrays) if self._cache else []

    def size(self) -> int:
        return max(self.lengths, default=0)

    def empty(self) -> bool:
        return not self.size()

    def is_trimmable(self) -> bool:
        return True

    def trim(self, n: int) -> int:
        """Forgets up to `n` tokens of every row, and says how many the longest one lost."""
        n = min(n, self.size())
        self.trim_rows(np.array([min(n, length) for length in self.lengths]))
        return n

    def trim_rows(self, counts: HostArray) -> None:
        if self._cache is not None and self.lengths:
            self._cache.trim(np.broadcast_to(counts, len(self.lengths)))

    def filter(self, batch_indices: Sequence[int] | Array) -> None:
        """Keeps these rows, which may repeat. A cache without rows stays open to any batch."""
        if self.lengths:
            self._rows = len(batch_indices)
            self._cache = self._cache and self._cache.fork(batch_indices)
