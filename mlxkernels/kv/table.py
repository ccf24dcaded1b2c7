"""Which pages hold each row's tokens, and copying a shared one before it is written to."""

import operator
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlxkernels.core import interrupts
from mlxkernels.core.arrays import Array, HostArray, namespace
from mlxkernels.kv.pool import Pool


class Table:
    def __init__(self, pool: Pool, page_size: int, rows: int) -> None:
        self.pool, self.page_size = pool, page_size
        self.lengths, self._pages = [0] * rows, [list[int]() for _ in range(rows)]
        # For each row, how many pages after its first have been dropped. The first stands in their
        # places, which no query reads.
        self.dropped = [0] * rows
        self.centres: Array | None = None  # of each row's keys, once a quantized cache has some
        self._array: Array | None = None  # `for_kernels` keeps it until a row's pages change
        pool.tables.add(self)

    def __del__(self) -> None:
        self.pool.abandoned.extend(self._pages)

    @property
    def pages(self) -> int:
        """Those that its rows hold."""
        return sum(map(len, self._pages)) - sum(self.dropped)

    def as_array(self) -> HostArray:
        """Its width is a power of two, so that XLA compiles few programs."""
        width = 1 << (max(map(len, self._pages)) - 1).bit_length()
        return np.array([row + [0] * (width - len(row)) for row in self._pages], np.int32)

    def for_kernels(self) -> Array:
        """`as_array`, in the pool's library."""
        if self._array is not None:
            return self._array
        array: Array = namespace(self.pool.kind or "numpy").array(self.as_array())
        if self.pool.kind != "jax":  # inside `jax.jit` it would be traced
            self._array = array
        return array

    def fork(self, rows: Sequence[int]) -> "Table":
        other = Table(self.pool, self.page_size, 0)
        if self.centres is not None and rows:
            other.centres = self.centres[self.pool.index(rows)]
        with self.pool.lock, interrupts.deferred():
            self.pool.start_writes(other.centres)  # so that the fork can go to another thread
            for b in rows:
                self.pool.share(self._pages[b])
                other._pages.append(list(self._pages[b]))
                other.lengths.append(self.lengths[b])
                other.dropped.append(self.dropped[b])
        return other

    def extend(self, other: "Table") -> None:
        """Adds its rows, copying their pages if they lie in another pool."""
        pool, rows = self.pool, [list(row) for row in other._pages]
        centres = self._centres_with(other)
        with pool.lock, interrupts.deferred():
            if other.pool is pool:
                pool.share(page for row in rows for page in row)
            elif other.pages:
                rows = self._new_rows(other.lengths, other.dropped, other.pool.read(other._held()))
                pool.start_writes(centres)  # or they would keep the other pool's arrays alive
            self._array, self.centres = None, centres
            self._pages += rows
            self.lengths += other.lengths
            self.dropped += other.dropped

    def contents(self) -> list[Array]:
        """The pages that its rows hold, one after another."""
        with self.pool.lock:
            return self.pool.read(self._held())

    def fill(
        self,
        lengths: Sequence[int],
        dropped: Sequence[int],
        contents: Sequence[Array],
        centres: Array | None,
    ) -> None:
        """Gives an empty table what another's `contents` were."""
        self._pages = self._new_rows(lengths, dropped, contents)
        self.pool.start_writes(centres)
        self.lengths, self.dropped, self.centres = list(lengths), list(dropped), centres

    def drop_before(self, positions: Sequence[int]) -> None:
        """Each row gives back its whole pages before its position, other than the first."""
        with self.pool.lock, interrupts.deferred():
            for b, (row, position) in enumerate(zip(self._pages, positions, strict=True)):
                for index in range(1 + self.dropped[b], position // self.page_size):
                    self.pool.share(row[:1])
                    self.pool.release([row[index]])
                    row[index], self.dropped[b], self._array = row[0], index, None

    def _held(self) -> list[int]:
        rows = zip(self._pages, self.dropped, strict=True)
        return [page for row, count in rows for page in row[count:]]

    def _new_rows(
        self, lengths: Sequence[int], dropped: Sequence[int], contents: Sequence[Array]
    ) -> list[list[int]]:
        """Writes the contents of another table to free pages, and gives each row's."""
        pool, rows, taken = self.pool, [], []
        pool.require_room(len(contents[0]))
        pool.reserve(len(contents[0]), contents[0])
        for length, count in zip(lengths, dropped, strict=True):
            own = [pool.take() for _ in range(self._span(length) - count)]
            pool.share(own[:1] * count)
            rows.append(own[:1] * count + own)
            taken += own
        pool.write_pages(taken, contents)
        return rows

    def _centres_with(self, other: "Table") -> Array | None:
        """A table without centres has only empty rows, which get theirs at their first append."""
        like = other.centres if self.centres is None else self.centres
        if like is None:
            return None
        xp = namespace(self.pool.kind or other.pool.kind or "numpy")
        blanks = (xp.zeros((len(x.lengths), *like.shape[1:]), xp.float32) for x in (self, other))
        pairs = zip((self.centres, other.centres), blanks, strict=True)
        return xp.concatenate([blank if own is None else own for own, blank in pairs])

    def trim(self, counts: Sequence[int]) -> None:
        with self.pool.lock, interrupts.deferred():
            self._array = None
            for b, count in enumerate(counts):
                self.lengths[b] -= count
                kept = self._span(self.lengths[b])
                self.pool.release(self._pages[b][kept:])
                del self._pages[b][kept:]

    def append(self, stores: Sequence[Array], counts: Sequence[int], centres: Array | None) -> None:
        """Row b takes its first `counts[b]` tokens of `stores`, which are [B, T, Hk, row]."""
        pool, ends = self.pool, list(map(operator.add, self.lengths, counts))
        with pool.lock:
            # A write past a row's end is harmless, but JAX's takes the pool's arrays away.
            if pool.kind != "jax" and centres is self.centres and self._has_room(counts):
                self._write(stores, counts, ends)
                pool.after_append()
                self.lengths = ends
                return
            with interrupts.deferred():
                try:
                    self._make_room(counts, ends, like=stores[0])
                    self._write(stores, counts, ends)
                    pool.after_append()
                except BaseException:
                    self.trim([0] * len(counts))  # gives back the pages past each row's end
                    raise
                self.lengths, self.centres = ends, centres

    def last_pages(self, T: int) -> tuple[int, ...] | None:
        """Each row's, if T more tokens fit there."""
        has_room = self._has_room([T] * len(self.lengths))
        return tuple(map(operator.itemgetter(-1), self._pages)) if has_room else None

    def _has_room(self, counts: Sequence[int]) -> bool:
        """Whether each row's new tokens fit in its last page, and it shares that with no other."""
        for row, length, count in zip(self._pages, self.lengths, counts, strict=True):
            is_full = length + count > len(row) * self.page_size
            if count and (is_full or self.pool.users(row[-1]) > 1):
                return False
        return True

    def _make_room(self, counts: Sequence[int], ends: Sequence[int], like: Array) -> None:
        pool, self._array = self.pool, None
        pool.reclaim()
        copies = self._rows_that_must_copy(counts)
        needed = len(copies) + sum(map(self._span, ends)) - sum(map(len, self._pages))
        pool.require_room(needed)
        pool.reserve(needed, like)
        self._copy_last_pages(copies)
        for row, end in zip(self._pages, ends, strict=True):
            row += [pool.take() for _ in range(len(row), self._span(end))]

    def _write(self, stores: Sequence[Array], counts: Sequence[int], ends: Sequence[int]) -> None:
        pool, size, (B, T) = self.pool, self.page_size, stores[0].shape[:2]
        slot = self.lengths[0] % size
        if B == 1 and counts[0] == T and slot + T <= size and pool.kind != "jax":
            pool.write_run(self._pages[0][-1], slot, stores)
            return
        pages, slots = [], []
        for row, start, end in zip(self._pages, self.lengths, ends, strict=True):
            for position in range(start, end):
                pages.append(row[position // size])
                slots.append(position % size)
        rows = [x.reshape(-1, *x.shape[2:]) for x in stores]
        if min(counts) < T:
            taken = np.flatnonzero(np.arange(T) < np.array(counts)[:, None]).astype(np.int32)
            rows = [x[namespace(pool.kind or "numpy").array(taken)] for x in rows]
        pool.write_tokens(pages, slots, rows)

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
            for b, page in zip(rows, own, strict=True):
                self._pages[b][-1] = page
            self.pool.release(shared)
