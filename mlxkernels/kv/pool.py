"""The pages that a cache and its forks share."""

import functools
import importlib
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import (
    Array,
    HostArray,
    Kind,
    Spec,
    convert,
    dtype_in,
    kind_of,
    namespace,
)
from mlxkernels.core.jax_arrays import placement

# MLX's writes are lazy. While appends and attentions take turns, they run when the caller evaluates
# an attention. A caller may drop its attentions, so the pool starts them itself after so many.
_MOST_WRITES = 1024


class Pool:
    """Each array is [pages, Hk, page_size, row]. Callers hold `lock`."""

    def __init__(self, page: Sequence[Spec], max_pages: int) -> None:
        self.page, self.max_pages = page, max_pages
        self.lock = threading.RLock()
        self.arrays: list[Any] = []  # of the library in `kind`, which are written to in its own way
        self.kind: Kind | None = None
        self.device: Any = None  # of JAX arrays
        self._users: list[int] = []  # the rows that hold each page
        self._free: list[int] = []
        # Pages of caches that were collected, which can happen in the middle of any method here.
        self.abandoned: deque[list[int]] = deque()
        self.tables: weakref.WeakSet[object] = weakref.WeakSet()  # of the caches that share it
        self.was_read = False  # an attention has been built since the last append
        self._writes = 0

    def users(self, page: int) -> int:
        return self._users[page]

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)

    def reclaim(self) -> None:
        while self.abandoned:
            self.release(self.abandoned.popleft())

    def require_room(self, count: int) -> None:
        if count > (room := len(self._free) + self.max_pages - len(self._users)):
            raise MemoryError(
                f"[KVCache.append] The cache is full: this needs {count} more pages, and {room} of "
                f"max_pages={self.max_pages} are left."
            )

    def reserve(self, count: int, like: Array) -> None:
        """Grows by a quarter or more, so that a token is copied a bounded number of times."""
        if count <= len(self._free):
            return
        kind, size = kind_of(like), len(self._users)
        assert kind is not None
        added = min(max(count - len(self._free), size // 4), self.max_pages - size)
        xp, where = namespace(kind), {}
        if kind == "jax":
            where["device"] = self.device or placement([like])
        blank = [xp.zeros((added, *x.shape), dtype_in(xp, x.dtype), **where) for x in self.page]
        self.arrays = (
            list(map(xp.concatenate, map(list, zip(self.arrays, blank, strict=True))))
            if size
            else blank
        )
        self.kind, self.device = kind, where.get("device")
        self._users += [0] * added
        self._free[:0] = range(size + added - 1, size - 1, -1)

    def take(self) -> int:
        """One of the reserved pages."""
        page = self._free.pop()
        self._users[page] = 1
        return page

    def read(self, pages: Sequence[int] | HostArray) -> list[Array]:
        index = self.index(pages)
        return [x[index] for x in self.arrays]

    def write_pages(self, pages: Sequence[int], contents: Sequence[Array]) -> None:
        self._write((self.index(pages),), contents)

    def write_tokens(
        self, pages: Sequence[int], slots: Sequence[int], rows: Sequence[Array]
    ) -> None:
        """`rows` are [tokens, Hk, row]."""
        index = (
            np.array(pages)[:, None],
            np.arange(rows[0].shape[1])[None],
            np.array(slots)[:, None],
        )
        self._write(tuple(map(self.index, index)), rows)

    def write_run(self, page: int, slot: int, rows: Sequence[Array]) -> None:
        """`rows` are [1, tokens, Hk, row], and fit in this page. A slice needs no index arrays."""
        index = slice(page, page + 1), slice(None), slice(slot, slot + rows[0].shape[1])
        for x, value in zip(self.arrays, rows, strict=True):
            x[index] = value.swapaxes(1, 2)

    def after_append(self) -> None:
        """Starts the writes, unless an attention can be expected to.

        MLX evaluates only a thread's own graphs, and a cache or its fork may go to another thread.
        """
        self._writes += 1
        is_shared = threading.active_count() > 1 and len(self.tables) > 1
        if not self.was_read or is_shared or self._writes >= _MOST_WRITES:
            self.start_writes()
        self.was_read = False

    def start_writes(self, along_with: Array | None = None) -> None:
        if self.kind == "mlx":
            namespace("mlx").async_eval(self.arrays, along_with)
        self._writes = 0

    def index(self, values: Any) -> Array:
        values = np.array(values, np.int32)
        return convert(values, "mlx") if self.kind == "mlx" else values

    def _write(self, index: tuple[Array, ...], values: Sequence[Array]) -> None:
        """In place: each library reuses a buffer that nothing else holds."""
        if self.kind == "jax":
            self.arrays = _jax_write()(self.arrays, index, list(values))
            return
        for x, value in zip(self.arrays, values, strict=True):
            x[index] = value


@functools.cache
def _jax_write() -> Any:
    def write(arrays: list[Array], index: Any, values: list[Array]) -> list[Array]:
        # XLA's CPU scatter would widen a whole bfloat16 array, so bits are moved as integers.
        def bits(x: Array) -> Any:
            return x.view(f"uint{8 * x.dtype.itemsize}")

        return [
            bits(x).at[index].set(bits(value)).view(x.dtype)
            for x, value in zip(arrays, values, strict=True)
        ]

    return importlib.import_module("jax").jit(write, donate_argnums=0)
