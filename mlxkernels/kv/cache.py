"""`mk.KVCache`."""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mlxkernels.core.arrays import TITLES, Array, ArrayT, Kind, dtype_name, namespace
from mlxkernels.core.checks import ACTIVATIONS, Checker
from mlxkernels.core.jax_arrays import devices_of, placement
from mlxkernels.core.op import Results
from mlxkernels.core.tracing import is_traced
from mlxkernels.kv import centres
from mlxkernels.kv.pool import Pool
from mlxkernels.kv.rope import Rope, require_fit, require_range, turns
from mlxkernels.kv.table import Table
from mlxkernels.ops.attention import arguments as attending
from mlxkernels.ops.attention.api import attention
from mlxkernels.ops.attention.declaration import OP as ATTENTION
from mlxkernels.ops.attention.inputs import MAX_TOKENS, ragged_ranges
from mlxkernels.ops.kv_quantize import declaration as kv_quantize
from mlxkernels.ops.kv_quantize import formats, outliers
from mlxkernels.ops.kv_quantize.formats import Format
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call
from mlxkernels.runtime.selection import backend_request

_CHECK, _APPEND, _ATTEND = (Checker(f"KVCache{name}") for name in ("", ".append", ".attend"))
FORMATS = {
    "bfloat16": Format(),
    "float16": Format(),
    "fp8": Format(8, fp8=True),
    "int8": Format(8),
    "int4": Format(4),
}
_FLOATS = Format()
_GROUPS = (16, 32, 64, 128)
_MAX_SIZE = 2**16  # of a batch, a head count, a head or a page
_MAX_PAGES = 2**30

Counts = int | Sequence[int] | Array


class Ends(NamedTuple):
    """Where each row of a cache ends."""

    lengths: tuple[int, ...]
    pages: tuple[int, ...]
    slots: tuple[int, ...]
    pool: list[Array]
    constants: list[Array]  # the table, and any centres
    settings: Hashable


class KVCache:
    """Keys and values in pages, with a length for each row.

    It takes its library and its device from the first arrays that are appended. It is changed in
    place, so use it outside `mx.compile` and `jax.jit`. A call that raises leaves it as it was,
    and Ctrl-C leaves all of an append or none.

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
        backend_request(check, backend)
        limit = (
            _MAX_PAGES if max_pages is None else check.count("max_pages", max_pages, 1, _MAX_PAGES)
        )
        self._pool = Pool(self._options.results((self._heads, self._page_size, self._D)), limit)
        self._table = Table(self._pool, self._page_size, rows)
        self._admitted: dict[Checker, list[object]] = {}  # what last passed each method's checks

    def __copy__(self) -> "KVCache":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "KVCache":
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise _CHECK.type_error(
            "a cache cannot be pickled, since its pages are shared with its forks. `fork()` copies "
            "it, and `dequantize()` gives its contents."
        )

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
        kind = self._admit(_APPEND, "B T Hk D", k=k, v=v)
        B, T, _, _ = k.shape
        counts = [T] * B if lengths is None else self._counts(_APPEND, "lengths", lengths, T)
        if is_traced(kind, [k, v]):
            raise _APPEND.type_error("k or v is traced; a cache is filled outside transformations.")
        if not any(counts):
            return
        starts = self._table.lengths
        if (longest := max(map(operator.add, starts, counts))) > MAX_TOKENS:
            _APPEND.count("a row's new length", longest, 0, MAX_TOKENS)
        angles = None if self._rope is None else self._turns(kind, starts, T, of_keys=True)
        inputs = kv_quantize.Inputs(k, v, angles)
        options, taken_off = self._options, self._table.centres
        if self._rope is not None and self._rope.xpos_scale_base is not None:
            require_range(_APPEND, self._rope, self._format, starts, counts, inputs)
        if options.mixed and not all(starts):
            taken_off = centres.with_new_rows(
                kind, taken_off, starts, counts, inputs, options.interleaved
            )
        inputs = kv_quantize.Inputs(k, v, angles, taken_off)
        call = Call(kv_quantize.OP, inputs, options, self._backend, title=_APPEND.op)
        self._table.append(dispatch.run(call), counts, taken_off)

    def attend(
        self,
        q: ArrayT,
        *,
        lengths: Counts | None = None,
        scale: float | None = None,
        causal: bool = True,
        window: tuple[int | None, int | None] | None = None,
        softcap: float | None = None,
        num_splits: int | None = None,
        return_lse: bool = False,
    ) -> ArrayT | tuple[ArrayT, ArrayT]:
        """`mk.attention` of `q`, `[B, Tq, H, D]`, on the cache. It cannot be differentiated.

        Row b's first `lengths[b]` queries, or all Tq, are those of its last tokens. The rest give
        zero. So after a ragged append, pass the same `lengths`.
        """
        kind, (B, Tq, H, _) = self._admit(_ATTEND, "B Tq H D", q=q), q.shape
        _ATTEND.multiple("q has {} heads", H, "the cache's {}", self._heads)
        counts = [Tq] * B if lengths is None else self._counts(_ATTEND, "lengths", lengths, Tq)
        options = attending.checked_options(_ATTEND, scale, causal, window, softcap, num_splits)
        needs_lse = _ATTEND.flag("return_lse", return_lse)
        options = options._replace(form=self._options.form, heads_first=True, needs_lse=needs_lse)
        if not any(self._table.lengths):
            nothing = q[:, :0, : self._heads]
            return attention(q, nothing, nothing, return_lse=return_lse, backend=self._backend)
        is_mixed, shifts = self._options.mixed, None
        turned: Array = q if self._rope is None and not is_mixed else self._turned(kind, q, counts)
        if self._table.centres is not None and (return_lse or options.softcap):
            factor = self._D**-0.5 if options.scale is None else options.scale
            group = self._options.group
            shifts = centres.score_shifts(kind, self._table.centres, turned, group, factor)
        pool, held = self._pool, tuple(self._table.lengths)
        ranges = ragged_ranges(kind, options.window, Tq, tuple(counts), held)
        if kind == "jax":
            ranges = namespace(kind).array(ranges)
        with pool.lock:
            keys, values = formats.stores_in(pool.arrays)
            inputs = attending.inputs_of(turned, keys, values, self._table.for_kernels(), ranges)
            if options.softcap:  # without a cap, the softmax does not feel a shift
                inputs, shifts = inputs._replace(shifts=shifts), None
            y, lse = dispatch.run(Call(ATTENTION, inputs, options, self._backend, title=_ATTEND.op))
            pool.was_read = True
        y = self._prepared(y, None, dtype_name(q)) if is_mixed else y.astype(q.dtype)
        if not return_lse:
            return y
        if shifts is not None:  # a query that sees no key may hold anything, and so may its shift
            lse = namespace(kind).where(lse == -math.inf, lse, lse + shifts)
        return y, lse.swapaxes(1, 2)

    def dequantize(self) -> tuple[Any, Any]:
        """The stored keys and values in float32: `[B, longest, Hk, D]`, zero past a row's end.

        Before the first append they are NumPy arrays.
        """
        B, T = len(self._table.lengths), max(self._table.lengths, default=0)
        xp = namespace(self._pool.kind or "numpy")
        if not T:
            shape = B, 0, self._heads, self._D
            return xp.zeros(shape, xp.float32), xp.zeros(shape, xp.float32)
        with self._pool.lock:
            pages = self._pool.read(self._table.as_array()[:, : -(-T // self._page_size)].ravel())
        held = xp.array(np.arange(T) < np.array(self._table.lengths)[:, None])[..., None, None]
        k, v = (
            formats.decode(xp, store, self._options.form).swapaxes(1, 2)
            for store in formats.stores_in(pages)
        )
        k, v = (x.reshape(B, -1, self._heads, self._D)[:, :T] for x in (k, v))
        if self._table.centres is not None:
            k, v = (outliers.mix(xp, x, self._options.group) for x in (k, v))
            k = k + self._table.centres[:, None]
        return xp.where(held, k, 0.0), xp.where(held, v, 0.0)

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

    # The next four are for a recorded step, which appends and attends on placeholders.

    def _ends(self, rows: int, T: int, locks: list[Any]) -> "Ends | None":
        """None unless each row has room in a last page of its own. It locks the pages."""
        table, pool, size = self._table, self._pool, self._page_size
        pool.lock.acquire()
        locks.append(pool.lock)
        lengths = tuple(table.lengths)
        if len(lengths) != rows or not all(lengths) or (pages := table.last_pages(T)) is None:
            return None
        constants = [table.for_kernels()] + ([] if table.centres is None else [table.centres])
        slots = tuple(map(size.__rmod__, lengths))
        return Ends(lengths, pages, slots, pool.arrays, constants, (self._options, self._backend))

    def _stores_of(self, k: Array, v: Array, centres: Array | None = None) -> Results:
        inputs = kv_quantize.Inputs(k, v, None, centres)
        return dispatch.run(Call(kv_quantize.OP, inputs, self._options, self._backend))

    def _mixed(self, x: Array, dtype: Any) -> Array:
        """Queries as the keys are stored, or an output as the values were given."""
        name = str(dtype).rpartition(".")[2]
        return self._prepared(x, None, name) if self._options.mixed else x

    def _take_written(self, arrays: list[Array], T: int) -> None:
        self._pool.arrays = arrays
        self._table.lengths = list(map(T.__add__, self._table.lengths))

    def _admit(self, check: Checker, layout: str, **arrays: Array) -> Kind:
        """Checks the arrays, unless they look like the last ones that passed, as in a decode."""
        held = self._pool.kind
        looks: list[object] = [held, len(self._table.lengths)]
        for x in arrays.values():
            looks += type(x), getattr(x, "shape", None), getattr(x, "dtype", None)
        if held is not None and held != "jax" and self._admitted.get(check) == looks:
            return held  # JAX arrays also have a device to check
        kind = self._check_arrays(check, layout, arrays)
        self._admitted[check] = looks
        return kind

    def _check_arrays(self, check: Checker, layout: str, arrays: dict[str, Array]) -> Kind:
        kind, pool = check.kind(arrays, {}), self._pool
        if pool.kind not in (None, kind):
            held, given = (TITLES[x] for x in (pool.kind or kind, kind))
            raise check.type_error(f"the cache holds {held} arrays, and was given {given} ones.")
        sizes = {"B": len(self._table.lengths), "Hk": self._heads, "D": self._D}
        for name, x in arrays.items():
            check.shape(name, x, sizes, layout)
            check.dtype(name, x, ACTIVATIONS)
            if (
                kind == "jax"
                and pool.arrays
                and not is_traced(kind, [x])
                and placement([x]) is not None
                and devices_of(x) != pool.arrays[0].devices()
            ):
                raise check.value_error(
                    f"{name} is on {devices_of(x)}, and the cache on {pool.arrays[0].devices()}."
                )
        return kind

    def _counts(
        self, check: Checker, name: str, given: Counts, most: float = math.inf
    ) -> list[int]:
        counts, B = check.counts(f"an entry of {name}", given, most), len(self._table.lengths)
        is_single = not isinstance(given, Sequence) and not getattr(given, "ndim", 0)
        if not is_single and len(counts) != B:
            raise check.value_error(f"{name} has {len(counts)} entries; expected B={B}.")
        return counts * B if is_single else counts

    def _turns(self, kind: Kind, starts: Sequence[int], T: int, of_keys: bool) -> Array:
        assert self._rope is not None
        table: Array = namespace(kind).array(turns(self._rope, self._D, tuple(starts), T, of_keys))
        return table

    def _turned(self, kind: Kind, q: Array, counts: Sequence[int]) -> Array:
        """The queries in float32, turned and mixed as the keys are."""
        if self._rope is None:
            return self._prepared(q, None, "float32")
        starts = list(map(operator.sub, self._table.lengths, counts))
        return self._prepared(q, self._turns(kind, starts, q.shape[1], of_keys=False), "float32")

    def _prepared(self, x: Array, angles: Array | None, dtype: str) -> Any:
        """One launch of the kernel that prepares keys. To mix an output is to unmix its values."""
        _, group, _, interleaved, mixed = self._options
        options = kv_quantize.Options(_FLOATS, group, dtype, interleaved, mixed)
        inputs = kv_quantize.Inputs(x, None, angles)
        return dispatch.run(Call(kv_quantize.OP, inputs, options, self._backend, title=_ATTEND.op))[
            0
        ]


def _options(format: object, D: int, group_size: object, rope: Rope | None) -> kv_quantize.Options:
    check = _CHECK
    if not isinstance(format, str) or format not in FORMATS:
        raise check.value_error(f"format is {format!r}; expected one of {', '.join(FORMATS)}.")
    form, group = (
        FORMATS[format],
        math.gcd(D, 64) if group_size is None else check.count("group_size", group_size),
    )
    if form.bits and (group not in _GROUPS or D % group):
        given = "" if group_size is None else f", not {group}"
        raise check.value_error(
            f"{format} needs a group_size of 16, 32, 64 or 128 that divides head_dim={D}{given}."
        )
    if rope is not None:
        require_fit(check, rope, D)
    dtype = "uint32" if form.bits else format
    # xPos makes a key's channels unequal on purpose, and its query's make up for that.
    is_mixed = form.bits > 0 and (rope is None or rope.xpos_scale_base is None)
    is_interleaved = rope is not None and rope.interleaved
    return kv_quantize.Options(form, group if form.bits else D, dtype, is_interleaved, is_mixed)
