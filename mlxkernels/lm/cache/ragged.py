"""A batch of KV caches in which each row has a length of its own.

mlx-lm's batch pads on the left, so a row cannot lose a token unless all its keys move. Here the
rows begin together and end apart, and to take tokens back from one only shortens its length.
"""

import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.cache.paged import is_attention_patched
from mlxkernels.lm.patching.mlx_lm_private import NEXT_SLOT, TEMPORAL_ORDER

_GROWTH = 256  # keys. It is also how many a sliding window holds beyond those that it needs


class RaggedKeys(tuple[Array, ...]):
    """The codes, scales and biases of quantized keys, and how many of them each row holds."""

    lengths: tuple[int, ...]


class RaggedCache:
    """Rows of mlx-lm's plain, quantized or sliding-window cache. It has mlx-lm's protocol."""

    def __init__(self, layer: Any) -> None:
        """A batch of one row. The layer must be one that it `takes`."""
        self.keys, self.values = layer.keys, layer.values
        self.window: int | None = getattr(layer, "max_size", None)
        self.lengths = [int(layer.offset)]  # of the keys that each row holds
        if hasattr(layer, "bits"):  # having it sends a layer to mlx-lm's quantized attention
            self.bits, self.group_size = layer.bits, layer.group_size
        if self.window is not None and self.keys is not None:
            window = self.window
            self._change(lambda x: getattr(layer, TEMPORAL_ORDER)(x)[:, :, -window:])
            self.lengths = [self.capacity]
        self.dropped = [int(layer.offset) - self.lengths[0]]  # tokens that have left the window

    @staticmethod
    def takes(layer: Any) -> bool:
        stock = importlib.import_module("mlx_lm.models.cache")
        if type(layer) is stock.RotatingKVCache:
            return not layer.keep
        return type(layer) in (stock.KVCache, stock.QuantizedKVCache)

    @classmethod
    def merge(cls, layers: Sequence[Any]) -> "RaggedCache":
        first, *others = map(cls, layers)
        first.extend(*others)
        return first

    @property
    def arrays(self) -> list[Array]:
        """Each is [B, heads, capacity, size]."""
        if self.keys is None:
            return []
        return [*self.keys, *self.values] if hasattr(self, "bits") else [self.keys, self.values]

    @arrays.setter
    def arrays(self, arrays: list[Array]) -> None:
        is_quantized = hasattr(self, "bits")
        self.keys, self.values = (tuple(arrays[:3]), tuple(arrays[3:])) if is_quantized else arrays

    @property
    def capacity(self) -> int:
        return 0 if self.keys is None else self.arrays[0].shape[2]

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(map(operator.add, self.lengths, self.dropped))

    @property
    def offset(self) -> Array:
        offsets: Array = namespace("mlx").array(self.offsets)
        return offsets

    @property
    def state(self) -> list[Array]:
        return self.arrays

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    def has_room(self, T: int) -> bool:
        """Whether T more tokens fit in the arrays as they are."""
        return max(self.lengths) + T <= self.capacity and not self._must_slide(T)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        window = window_size or self.window
        if window is None and not return_array and self._is_read_by_lengths():
            return "causal"
        self._slide(N)
        keys = np.arange(max(self.lengths) + N)
        places = self._places(N)[:, None, :, None]
        seen = keys <= places
        return namespace("mlx").array(seen if window is None else seen & (keys > places - window))

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Any, Any]:
        mx, T, new = namespace("mlx"), keys.shape[2], [keys, values]
        if hasattr(self, "bits"):
            new = [part for x in new for part in mx.quantize(x, self.group_size, self.bits)]
        if self.keys is None:
            self.arrays = [x[:, :, :0] for x in new]
        self._slide(T)
        if not self.has_room(T):
            self._resize(max(self.lengths) + T)
        places = mx.array(self._places(T)[:, None, :, None])
        self.arrays = [
            mx.put_along_axis(held, places, x.astype(held.dtype), axis=2)
            for held, x in zip(self.arrays, new, strict=True)
        ]
        self.lengths = [length + T for length in self.lengths]
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        used = [x[:, :, : max(self.lengths)] for x in self.arrays]
        if not hasattr(self, "bits"):
            return used[0], used[1]
        keys = RaggedKeys(used[:3])
        keys.lengths = tuple(self.lengths)
        return keys, tuple(used[3:])

    def trim_rows(self, counts: Sequence[int]) -> None:
        """A sliding window can take back the tokens of its latest call."""
        if self.keys is not None:
            self.lengths = [n - int(count) for n, count in zip(self.lengths, counts, strict=True)]

    def filter(self, rows: Sequence[int]) -> None:
        self.lengths = [self.lengths[row] for row in rows]
        self.dropped = [self.dropped[row] for row in rows]
        index = namespace("mlx").array(rows)
        self._change(lambda x: x[index])
        if self.capacity > max(self.lengths) + 2 * _GROWTH:
            self._resize(max(self.lengths))

    def extend(self, *others: "RaggedCache") -> None:
        parts = self, *others
        self.lengths = [length for part in parts for length in part.lengths]
        self.dropped = [count for part in parts for count in part.dropped]
        if self.keys is None:
            return
        for part in parts:
            part._resize(max(self.lengths))
        columns = zip(*(part.arrays for part in parts), strict=True)
        self.arrays = [namespace("mlx").concatenate(list(arrays)) for arrays in columns]

    def extract(self, row: int) -> Any:
        """The row as mlx-lm's own cache, with arrays of its own."""
        mx, stock = namespace("mlx"), importlib.import_module("mlx_lm.models.cache")
        first, stop = 0, self.lengths[row]
        if self.window is not None:
            layer, first = stock.RotatingKVCache(self.window), max(stop - self.window, 0)
            setattr(layer, NEXT_SLOT, stop - first)
        elif hasattr(self, "bits"):
            layer = stock.QuantizedKVCache(self.group_size, self.bits)
        else:
            layer = stock.KVCache()
        if own := [mx.contiguous(x[row : row + 1, :, first:stop]) for x in self.arrays]:
            layer.keys, layer.values = (tuple(own[:3]), tuple(own[3:])) if own[2:] else own
        layer.offset = self.offsets[row]
        return layer

    def _is_read_by_lengths(self) -> bool:
        return getattr(self, "bits", None) in (4, 8) and is_attention_patched()

    def _places(self, T: int) -> Any:
        """`[B, T]`: where the next tokens go."""
        return np.add.outer(self.lengths, np.arange(T)).astype(np.int32)

    def _change(self, change: Callable[[Array], Array]) -> None:
        if self.keys is not None:
            self.arrays = list(map(change, self.arrays))

    def _resize(self, length: int) -> None:
        """The capacity becomes the next multiple of the growth above `length`."""
        mx, capacity = namespace("mlx"), (length // _GROWTH + 1) * _GROWTH
        if (added := capacity - self.capacity) > 0:
            self._change(lambda x: mx.pad(x, [(0, 0), (0, 0), (0, added), (0, 0)]))
        elif added:
            self._change(lambda x: mx.contiguous(x[:, :, :capacity]))

    def _must_slide(self, T: int) -> bool:
        longest = max(self.lengths)
        return self.window is not None and longest - self.window > max(_GROWTH - T, 0)

    def _slide(self, T: int) -> None:
        """Now and then, each row drops the keys that have left its window."""
        if self.window is None or not self._must_slide(T):
            return
        mx, window = namespace("mlx"), self.window
        counts = [max(length - window, 0) for length in self.lengths]
        self._change(lambda x: mx.stack([x[b, :, n : n + window] for b, n in enumerate(counts)]))
        self.lengths = list(map(operator.sub, self.lengths, counts))
        self.dropped = list(map(operator.add, self.dropped, counts))
