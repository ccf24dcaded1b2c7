"""The cache of `mk.nn.Attention`, on which the paged layers of mlx-lm's models are built."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mlxkernels.core.arrays import Array, HostArray
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.kv.cache import KVCache


class AttentionCache:
    """A `KVCache` that learns its shape from the first tokens. Its rows hold no padding.

    It has the members with which mlx-lm and `mk.lm.rollback` evaluate, trim and batch caches. With
    `keys_before`, a query sees only so many keys before its own, and older pages are dropped.
    """

    def __init__(
        self, options: dict[str, Any], rows: int = 1, keys_before: int | None = None
    ) -> None:
        self._options, self._rows = options, rows  # until the first keys tell the shape
        self._keys_before = keys_before
        self.keeps_every_key = False  # for now, so that it can be cut anywhere
        self._cache: KVCache | None = None
        self._remaining: HostArray | None = None  # of each row's tokens, in a right-padded prefill

    def empty_with(self, options: dict[str, Any]) -> Self:
        """A new cache for the same layer, in which these options of `KVCache` replace its own."""
        options = self._options | options
        KVCache(0, **options)  # checks them now
        return type(self)(options, self._rows, self._keys_before)

    def append(self, k: Array, v: Array, lengths: Sequence[int] | None, spare: int = 0) -> None:
        """`k` and `v` are `[B, T, Hk, D]`. They give the sizes that the options leave out.

        Afterwards it can take back these tokens, and `spare` more.
        """
        B, T, Hk, D = k.shape
        cache = self._cache if self._cache and self._cache.lengths else self._new_pages(B, Hk, D)
        before = cache.lengths
        cache.append(k, v, lengths=lengths)
        self._cache = cache
        if self._keys_before is not None and not self.keeps_every_key:
            cache._table.drop_before([n - self._keys_before - spare for n in before])
        if self._remaining is not None:
            self._remaining = self._remaining - T

    def unpadded(self, T: int) -> list[int] | None:
        """In a right-padded prefill, how many of each row's next T tokens are there."""
        return None if self._remaining is None else np.clip(self._remaining, 0, T).tolist()

    @property
    def pages(self) -> KVCache:
        assert self._cache is not None
        return self._cache

    @property
    def lengths(self) -> list[int]:
        """The tokens in each row."""
        return [0] * self._rows if self._cache is None else self._cache.lengths

    @property
    def shortest(self) -> list[int]:
        """The fewest tokens to which each row can be trimmed."""
        if self._cache is None or self._keys_before is None:
            return [0] * len(self.lengths)
        table, needed = self._cache._table, self._keys_before
        return [(count + 1) * table.page_size + needed if count else 0 for count in table.dropped]

    @property
    def nbytes(self) -> int:
        """Of its own rows' pages."""
        if self._cache is None or not self._cache.nbytes:
            return 0
        return self._cache.nbytes // len(self._cache._pool.arrays[0]) * self._cache._table.pages

    @property
    def state(self) -> list[Any]:
        """What stops a stock save, and the arrays to evaluate between the steps of a prefill."""
        return [_NotSaved(), *(self._cache._pool.arrays if self._cache else ())]

    def size(self) -> int:
        return max(self.lengths, default=0)

    def empty(self) -> bool:
        return not self.size()

    def is_trimmable(self) -> bool:
        """To mlx-lm this means by any number of tokens."""
        return not any(self.shortest)

    def trim(self, n: int) -> int:
        """Forgets up to `n` tokens of every row, and says how many the longest one lost."""
        n = min(n, self.size())
        self.trim_rows(np.array([min(n, length) for length in self.lengths]))
        return n

    def trim_rows(self, counts: HostArray) -> None:
        if self._cache is not None and self.lengths:
            self.require_reach(counts)
            self._cache.trim(np.broadcast_to(counts, len(self.lengths)))

    def require_reach(self, counts: HostArray | int) -> None:
        """Raises if a row would need keys that it has dropped."""
        reach = np.subtract(self.lengths, self.shortest)
        if any(self.shortest) and (np.minimum(counts, self.lengths) > reach).any():
            raise ValueError(
                f"[rollback] A window has dropped its older keys, and can take back only "
                f"{reach.tolist()} tokens."
            )

    def prepare(
        self, *, lengths: Sequence[int] | None = None, left_padding: Any = None, **_: Any
    ) -> None:
        if left_padding is not None:
            raise UnsupportedError("[paged_cache] Pad on the right, as batch_generate does.")
        self._remaining = None if lengths is None else np.array(lengths)

    def finalize(self) -> None:
        self._remaining = None

    def filter(self, batch_indices: Sequence[int] | Array) -> None:
        """Keeps these rows, which may repeat. A cache without rows stays open to any batch."""
        if self.lengths:
            self._rows = len(batch_indices)
            self._cache = self._cache and self._cache.fork(batch_indices)
        if self._remaining is not None:
            self._remaining = self._remaining[np.array(batch_indices)]

    def extend(self, other: Self) -> None:
        is_alike = type(other) is type(self) and other._keys_before == self._keys_before
        if not is_alike or other._options != self._options:
            raise UnsupportedError(
                "[paged_cache] Every prompt of a batch needs a paged cache of the same format."
            )
        if (like := self._cache or other._cache) is None:
            self._rows += other._rows
            return
        shape = like._heads, like._D
        mine, theirs = (x._cache or x._new_pages(x._rows, *shape) for x in (self, other))
        if (theirs._heads, theirs._D) != shape:
            raise UnsupportedError("[paged_cache] These caches belong to different models.")
        mine._table.extend(theirs._table)
        self._cache = mine

    def extract(self, idx: int) -> Self:
        """With pages of its own, so that it does not keep a whole batch's alive."""
        row = copy.copy(self)
        row.filter([idx])
        return self.merge([row])

    @classmethod
    def merge(cls, caches: Sequence[Self]) -> Self:
        """A cache that is still open to any batch counts as one row."""
        merged = cls(caches[0]._options, 0, caches[0]._keys_before)
        for cache in caches:
            merged.extend(cache if cache.lengths else cls(cache._options, 1, cache._keys_before))
        return merged

    def _new_pages(self, rows: int, heads: int, D: int) -> KVCache:
        sizes: dict[str, Any] = {"kv_heads": heads, "head_dim": D}
        return KVCache(rows, **sizes | self._options)


class _NotSaved:
    def __repr__(self) -> str:
        return "a paged cache cannot be saved, except under mk.patch()"
