"""`mk.KVCache`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxkernels import _arrays, _dispatch, _transforms
from mlxkernels._arrays import Array, Kind
from mlxkernels._call import Call
from mlxkernels._math import encode, formats
from mlxkernels._math.formats import Format, Store
from mlxkernels._validate import ACTIVATIONS, Checker
from mlxkernels.kv.pool import Pool
from mlxkernels.kv.rope import Rope, turns
from mlxkernels.kv.table import Table
from mlxkernels.ops import _attending as attending
from mlxkernels.ops.attention import attention

_CHECK, _APPEND, _ATTEND = (Checker(f"KVCache{name}") for name in ("", ".append", ".attend"))
FORMATS = {
    "bfloat16": Format(),
    "float16": Format(),
    "fp8": Format(8, fp8=True),
    "int8": Format(8),
    "int4": Format(4),
}
_GROUPS = (16, 32, 64, 128)
_MAX_SIZE = 2**16  # of a batch, a head count, a head or a page
_MAX_PAGES = 2**30

Counts = int | Sequence[int] | Array


class KVCache:
    """Keys and values in pages, with a length for each row.

    It takes its library and its device from the first arrays that are appended. It is changed in
    place, so use it outside `mx.compile` and `jax.jit`. A call that raises leaves it as it was.

    Args:
        batch: The rows.
        kv_heads: The heads of the keys and values.
        head_dim: Their size. The last three formats need a multiple of 16.
        format: "bfloat16", "float16", "fp8", "int8" or "int4".
        page_size: The tokens in a page.
        group_size: The channels that share a scale and a bias: 16, 32, 64 or 128. By default the
            largest up to 64 that divides `head_dim`.
        rope: Turns each key as it is appended, and each query in `attend`.
        max_pages: The most pages that it and its forks may hold. An append past that raises
            `MemoryError`.
        backend: "metal", "jax", "mlx", "metal-sim", or None to choose by the arrays.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        *,
        format: str = "bfloat16",
        page_size: int = 64,
        group_size: int | None = None,
        rope: Rope | None = None,
        max_pages: int | None = None,
        backend: str | None = None,
    ) -> None:
        check = _CHECK
        rows = check.count("batch", batch, 0, _MAX_SIZE)
        named = {"kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
        self._heads, self._D, self._page_size = (
            check.count(*pair, 1, _MAX_SIZE) for pair in named.items()
        )
        self._options = _options(format, self._D, group_size, rope)
        self._format, self._rope, self._backend = format, rope, backend
        _dispatch.backend_request(check, backend)
        limit = (
            _MAX_PAGES if max_pages is None else check.count("max_pages", max_pages, 1, _MAX_PAGES)
        )
        self._pool = Pool(self._options.results((self._heads, self._page_size, self._D)), limit)
        self._table = Table(self._pool, self._page_size, rows)

    def __copy__(self) -> "KVCache":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "KVCache":
        return self.fork()

    def __repr__(self) -> str:
        return f"KVCache(format={self._format!r}, lengths={self.lengths}, nbytes={self.nbytes})"

    @property
    def lengths(self) -> list[int]:
        """The tokens in each row."""
        return list(self._table.lengths)

    @property
    def nbytes(self) -> int:
        """Of all pages, used or spare. Forks share them."""
        return sum(x.nbytes for x in self._pool.arrays)

    def append(self, k: Array, v: Array, *, lengths: Counts | None = None) -> None:
        """Add `k` and `v`, `[B, T, Hk, D]`. Row b takes its first `lengths[b]` tokens, or all T."""
        kind = self._admit(_APPEND, k=(k, "B T Hk D"), v=(v, "B T Hk D"))
        counts = self._counts(
            _APPEND, "lengths", k.shape[1] if lengths is None else lengths, k.shape[1]
        )
        if _is_traced(kind, [k, v]):
            raise _APPEND.type_error("k or v is traced; a cache is filled outside transformations.")
        if not any(counts):
            return
        starts = self._table.lengths
        _APPEND.count("a row's new length", max(np.add(starts, counts)), 0, attending.MAX_TOKENS)
        inputs = encode.Inputs(k, v, self._turns(kind, starts, k.shape[1], of_keys=True))
        request = _dispatch.backend_request(_APPEND, self._backend)
        call = Call(_APPEND.op, "encode", kind, inputs, self._options, request, None)
        self._table.append(_dispatch.run(call), counts)

    def attend(
        self,
        q: Array,
        *,
        lengths: Counts | None = None,
        scale: float | None = None,
        causal: bool = True,
        window: tuple[int | None, int | None] | None = None,
        softcap: float | None = None,
        num_splits: int | None = None,
        return_lse: bool = False,
    ) -> Array | tuple[Array, Array]:
        """`mk.attention` of `q`, `[B, Tq, H, D]`, on the cache. It cannot be differentiated.

        Row b's first `lengths[b]` queries, or all Tq, are those of its last tokens. The rest give
        zero. So after a ragged append, pass the same `lengths`.
        """
        kind, (_, Tq, H, _) = self._admit(_ATTEND, q=(q, "B Tq H D")), q.shape
        _ATTEND.multiple("q has {} heads", H, "the cache's {}", self._heads)
        counts = self._counts(_ATTEND, "lengths", Tq if lengths is None else lengths, Tq)
        settings = attending.Settings.checked(
            _ATTEND, self._D, scale, causal, window, softcap, num_splits
        )
        _ATTEND.flag("return_lse", return_lse)
        if not any(self._table.lengths):
            nothing = q[:, :0, : self._heads]
            return attention(q, nothing, nothing, return_lse=return_lse, backend=self._backend)
        xp, turned = _arrays.namespace(kind), q
        if self._rope is not None:
            table = self._turns(
                kind, np.subtract(self._table.lengths, counts).tolist(), Tq, of_keys=False
            )
            turned = encode.rotate(xp, q, table, self._rope.interleaved)
        with self._pool.lock:
            ranges = attending.batch_ranges(kind, settings.window, Tq, counts, self._table.lengths)
            arrays = *self._stores(self._pool.arrays), ranges, xp.array(self._table.as_array())
            call = settings.paged(self._options.form).call(
                _ATTEND, kind, turned, *arrays, self._backend
            )
            y, lse = attending.run(call, return_lse=True)
        return (y.astype(q.dtype), lse) if return_lse else y.astype(q.dtype)

    def dequantize(self) -> tuple[Array, Array]:
        """The stored keys and values in float32: `[B, longest, Hk, D]`, zero past a row's end.

        Before the first append they are NumPy arrays.
        """
        B, T = len(self._table.lengths), max(self._table.lengths, default=0)
        xp = _arrays.namespace(self._pool.kind or "numpy")
        if not T:
            shape = B, 0, self._heads, self._D
            return xp.zeros(shape, xp.float32), xp.zeros(shape, xp.float32)
        with self._pool.lock:
            pages = self._pool.read(self._table.as_array()[:, : -(-T // self._page_size)].ravel())
        held = xp.array(np.arange(T) < np.array(self._table.lengths)[:, None])[..., None, None]
        k, v = (
            formats.decode(xp, store, self._options.form).swapaxes(1, 2)
            for store in self._stores(pages)
        )
        k, v = (xp.where(held, x.reshape(B, -1, self._heads, self._D)[:, :T], 0.0) for x in (k, v))
        return k, v

    def trim(self, n: Counts) -> None:
        """Forget the last `n` tokens: one number, or one for each row. Their pages become spare."""
        counts = self._counts(_CHECK, "n", n)
        if np.greater(counts, self._table.lengths).any():
            raise _CHECK.value_error(
                f"cannot trim {counts} tokens from rows of {self._table.lengths}."
            )
        self._table.trim(counts)

    def fork(self, rows: Counts | None = None) -> "KVCache":
        """A new cache of these rows, which may repeat. A shared page is copied when written to."""
        B = len(self._table.lengths)
        indices = range(B) if rows is None else _CHECK.counts("a row", rows, B - 1)
        other = object.__new__(KVCache)
        vars(other).update(vars(self), _table=self._table.fork(indices))
        return other

    def _admit(self, check: Checker, **arrays: tuple[Array, str]) -> Kind:
        kind, pool = check.kind({name: x for name, (x, _) in arrays.items()}, {}), self._pool
        if pool.kind not in (None, kind):
            held, given = (_arrays.TITLES[x] for x in (pool.kind or kind, kind))
            raise check.type_error(f"the cache holds {held} arrays, and was given {given} ones.")
        sizes = {"B": len(self._table.lengths), "Hk": self._heads, "D": self._D}
        for name, (x, layout) in arrays.items():
            spec: Any = _arrays.spec_of(x)
            check.shape(name, spec, sizes, layout)
            check.dtype(name, spec, ACTIVATIONS)
            if (
                kind == "jax"
                and pool.arrays
                and not _is_traced(kind, [x])
                and x.committed
                and x.devices() != pool.arrays[0].devices()
            ):
                raise check.value_error(
                    f"{name} is on {x.devices()}, and the cache on {pool.arrays[0].devices()}."
                )
        return kind

    def _counts(
        self, check: Checker, name: str, given: Counts, most: float = math.inf
    ) -> list[int]:
        counts, B = check.counts(f"an entry of {name}", given, most), len(self._table.lengths)
        if np.ndim(given) and len(counts) != B:
            raise check.value_error(f"{name} has {len(counts)} entries; expected B={B}.")
        return counts if np.ndim(given) else counts * B

    def _turns(self, kind: Kind, starts: Sequence[int], T: int, of_keys: bool) -> Array | None:
        if self._rope is None:
            return None
        return _arrays.namespace(kind).array(turns(self._rope, self._D, tuple(starts), T, of_keys))

    def _stores(self, arrays: Sequence[Array]) -> tuple[Store, Store]:
        return Store(*arrays[: len(arrays) // 2]), Store(*arrays[len(arrays) // 2 :])


def _is_traced(kind: Kind, arrays: Sequence[Array]) -> bool:
    """Without waiting for MLX arrays."""
    return _transforms.is_transformed(arrays) if kind == "mlx" else _arrays.is_traced(kind, arrays)


def _options(format: object, D: int, group_size: object, rope: Rope | None) -> encode.Options:
    check = _CHECK
    if not isinstance(format, str) or format not in FORMATS:
        raise check.value_error(f"format is {format!r}; expected one of {', '.join(FORMATS)}.")
    form, group = (
        FORMATS[format],
        math.gcd(D, 64) if group_size is None else check.count("group_size", group_size),
    )
    if form.bits and (group not in _GROUPS or D % group):
        raise check.value_error(
            f"{format} needs a group_size of 16, 32, 64 or 128 that divides head_dim={D}, "
            f"not {group}."
        )
    if rope is not None:
        if not isinstance(rope, Rope):
            raise check.type_error(f"rope is a {type(rope).__name__}; expected an mk.Rope.")
        if (dims := rope.dims or D) > D or dims % 2:
            raise check.value_error(
                f"rope turns {dims} channels; expected an even number up to {D}."
            )
        if rope.periods is not None and len(rope.periods) != dims // 2:
            raise check.value_error(f"rope has {len(rope.periods)} periods; expected {dims // 2}.")
    dtype = "uint32" if form.bits else format
    return encode.Options(
        form, group if form.bits else D, dtype, rope is not None and rope.interleaved
    )
