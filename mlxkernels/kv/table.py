"""Which pages hold each row's tokens, and copying a shared one before it is written to."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.kv.pool import Pool


class Table:
    def __init__(self, pool: Pool, page_size: int, rows: int) -> None:
        self.pool, self.page_size = pool, page_size
        self.lengths, self._pages = [0] * rows, [list[int]() for _ in range(rows)]

    def __del__(self) -> None:
        self.pool.abandoned.extend(self._pages)

    @property
    def pages(self) -> int:
        return sum(map(len, self._pages))

    def as_array(self) -> Array:
        """Its width is a power of two, so that XLA compiles few programs."""
        width = 1 << (max(map(len, self._pages)) - 1).bit_length()
        return np.array([row + [0] * (width - len(row)) for row in self._pages], np.int32)

    def fork(self, rows: Iterable[int]) -> "Table":
        other = Table(self.pool, self.page_size, 0)
        with self.pool.lock:
            for b in rows:
                self.pool.share(self._pages[b])
                other._pages.append(list(self._pages[b]))
                other.lengths.append(self.lengths[b])
        return other

    def extend(self, other: "Table") -> None:
        """Adds its rows, copying their pages if they lie in another pool."""
        pool, rows = self.pool, [list(row) for row in other._pages]
        held = [page for row in rows for page in row]
        with pool.lock:
            if other.pool is pool:
                pool.share(held)
            elif held:
                pool.require_room(len(held))
                contents = other.pool.read(held)
                pool.reserve(len(held), contents[0])
                rows = [[pool.take() for _ in row] for row in rows]
                pool.write_pages([page for row in rows for page in row], contents)
            self._pages += rows
            self.lengths += other.lengths

    def trim(self, counts: Sequence[int]) -> None:
        with self.pool.lock:
            for b, count in enumerate(counts):
                self.lengths[b] -= count
                kept = self._span(self.lengths[b])
                self.pool.release(self._pages[b][kept:])
                del self._pages[b][kept:]

    def append(self, stores: Sequence[Array], counts: Sequence[int]) -> None:
        """Row b takes its first `counts[b]` tokens of `stores`, which are [B, T, Hk, row]."""
        pool, size, T = self.pool, self.page_size, stores[0].shape[1]
        ends = np.add(self.lengths, counts).tolist()
        with pool.lock:
            pool.reclaim()
            copies = self._rows_that_must_copy(counts)
            needed = len(copies) + sum(map(self._span, ends)) - self.pages
            pool.require_room(needed)
            pool.reserve(needed, stores[0])
            self._copy_last_pages(copies)
            pages, slots = [], []
            for row, start, end in zip(self._pages, self.lengths, ends, strict=True):
                row += [pool.take() for _ in range(len(row), self._span(end))]
                index, slot = np.divmod(np.arange(start, end), size)
                pages.append(np.array(row[start // size :], int)[index - start // size])
                slots.append(slot)
            rows = [x.reshape(-1, *x.shape[2:]) for x in stores]
            if min(counts) < T:
                taken = np.flatnonzero(np.arange(T) < np.array(counts)[:, None]).astype(np.int32)
                rows = [x[namespace(pool.kind or "numpy").array(taken)] for x in rows]
            pool.write_tokens(np.concatenate(pages), np.concatenate(slots), rows)
            self.lengths = ends

    def _span(self, length: int) -> int:
        return -(-length // self.page_size)

    def _rows_that_must_copy(self, counts: Sequence[int]) -> list[int]:
        rows, leaving = [], Counter[int]()
        for b, (length, count) in enumerate(zip(self.lengths, counts, strict=True)):
            if count and length % self.page_size:
                page = self._pages[b][-1]
                leaving[page] += 1
                if self.pool.users(page) > leaving[page]:  # its last user keeps it
                    rows.append(b)
        return rows

    def _copy_last_pages(self, rows: Sequence[int]) -> None:
        if shared := [self._pages[b][-1] for b in rows]:
            own = [self.pool.take() for _ in rows]
            self.pool.write_pages(own, self.pool.read(shared))
            self.pool.release(shared)
            for b, page in zip(rows, own, strict=True):
                self._pages[b][-1] = page
