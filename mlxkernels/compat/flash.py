"""flash-attention 2's functions. Results always repeat, so `deterministic` changes nothing."""

from typing import Any

import numpy as np

from mlxkernels.compat.porting import Port
from mlxkernels.core.arrays import Array, HostArray, with_entries
from mlxkernels.core.checks import nan_unless_valid
from mlxkernels.ops.attention import arguments as attending
from mlxkernels.ops.attention.api import attention
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import MAX_TOKENS, Inputs
from mlxkernels.ops.attention.key_ranges import batch_ranges
from mlxkernels.ops.kv_quantize.reference import rotate
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, L, H, D]`."""
    port = Port("flash_attn_func", {"q": q, "k": k, "v": v})
    _refuse_extras(port, dropout_p, alibi_slopes, return_attn_probs)
    return attention(
        q, k, v, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap
    )


def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, with keys and values stacked as `[batch, Lk, 2, Hk, D]`."""
    port = Port("flash_attn_kvpacked_func", {"q": q, "kv": kv})
    _refuse_extras(port, dropout_p, alibi_slopes, return_attn_probs)
    k, v = _unstacked(port, "kv", kv, "batch Lk two Hk D")
    return flash_attn_func(q, k, v, 0.0, softmax_scale, causal, window_size, softcap)


def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, with all three stacked as `[batch, L, 3, H, D]`."""
    port = Port("flash_attn_qkvpacked_func", {"qkv": qkv})
    _refuse_extras(port, dropout_p, alibi_slopes, return_attn_probs)
    q, k, v = _unstacked(port, "qkv", qkv, "batch L three H D")
    return flash_attn_func(q, k, v, 0.0, softmax_scale, causal, window_size, softcap)


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
) -> Any:
    """Packed sequences, `[total, H, D]`. With a table, k and v are `[pages, page_size, Hk, D]`."""
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    port = Port(
        "flash_attn_varlen_func", {"q": q, "k": k, "v": v} | offsets, block_table=block_table
    )
    _refuse_extras(port, dropout_p, alibi_slopes, return_attn_probs)
    check, layout = port.check, "total_k Hk D" if block_table is None else "pages page_size Hk D"
    check.count("max_seqlen_q", max_seqlen_q)
    check.count("max_seqlen_k", max_seqlen_k)
    attending.check_arrays(check, q=(q, "total_q H D"), k=(k, layout), v=(v, layout))
    if block_table is None:
        masking: dict[str, Any] = {"causal": causal, "window": window_size, **offsets}
        return attention(
            q[None], k[None], v[None], scale=softmax_scale, softcap=softcap, **masking
        )[0]

    queries = check.packed(port.kind, "cu_seqlens_q", cu_seqlens_q, {"B": 1, "T": len(q)})
    port.sizes |= {"batch": len(queries) - 1, "entries": len(queries)}
    keys = np.diff(port.readable("cu_seqlens_k", "entries"))
    table = _table(port, keys, len(k), k.shape[1])
    options = attending.checked_options(check, softmax_scale, causal, window_size, softcap)
    first = np.arange(len(keys)) * table.shape[1] * k.shape[1]  # the tables are laid end to end
    ranges, options = attending.sequence_ranges(port.kind, options, len(q), queries, first, keys)
    inputs = Inputs(q[None], k, v, table=port.xp.array(table.reshape(1, -1)), ranges=ranges)
    y = dispatch.run(Call(OP, inputs, options, title=check.op))[0][0]
    return nan_unless_valid(port.kind, cu_seqlens_q, len(q), [y])[0]


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Packed sequences, with keys and values stacked as `[total_k, 2, Hk, D]`."""
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    port = Port("flash_attn_varlen_kvpacked_func", {"q": q, "kv": kv} | offsets)
    _refuse_extras(port, dropout_p, alibi_slopes, return_attn_probs)
    k, v = _unstacked(port, "kv", kv, "total_k two Hk D")
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = softmax_scale, causal, window_size, softcap
    return flash_attn_varlen_func(q, k, v, *packing, 0.0, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Packed sequences, with all three stacked as `[total, 3, H, D]`."""
    port = Port("flash_attn_varlen_qkvpacked_func", {"qkv": qkv, "cu_seqlens": cu_seqlens})
    _refuse_extras(port, dropout_p, alibi_slopes, return_attn_probs)
    q, k, v = _unstacked(port, "qkv", qkv, "total three H D")
    port.check.count("max_seqlen", max_seqlen)
    port.check.packed(port.kind, "cu_seqlens", cu_seqlens, {"B": 1, "T": len(qkv)})
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = softmax_scale, causal, window_size, softcap
    return flash_attn_varlen_func(q, k, v, *packing, 0.0, *options)


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: int | Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any | tuple[Any, ...]:
    """Attention on a cache, after writing any `k` and `v` at `cache_seqlens`.

    Returns the output, then the log-sum-exp if it is asked for, and then, if `k` was given, the two
    caches that the original would have left in place. As in the original, a query that sees no key
    has a log-sum-exp of plus infinity.
    """
    one_length = cache_seqlens is None or isinstance(cache_seqlens, int | np.integer)
    port = Port(
        *("flash_attn_with_kvcache", {"q": q, "k_cache": k_cache, "v_cache": v_cache}),
        k=k,
        v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
        cache_seqlens=None if isinstance(cache_seqlens, int | np.integer) else cache_seqlens,
    )
    port.refuse(alibi_slopes=alibi_slopes)
    check, xp, pool = port.check, port.xp, "pages page_size Hk D"
    port.sizes |= attending.check_arrays(
        check, q=(q, "batch Lq H D"), k_cache=(k_cache, pool), v_cache=(v_cache, pool)
    )
    port.shapes(
        k="batch L Hk D",
        v="batch L Hk D",
        rotary_cos="positions pairs",
        rotary_sin="positions pairs",
    )
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise check.value_error("k and v go together, and so do rotary_cos and rotary_sin.")
    if (k is None and rotary_cos is not None) or (k is not None and cache_seqlens is None):
        raise check.value_error("a rotation needs k and v, and they need cache_seqlens.")
    options = attending.checked_options(
        check, softmax_scale, causal, window_size, softcap, num_splits
    )
    (B, Lq), L, size = q.shape[:2], port.sizes.get("L", 0), k_cache.shape[1]
    whole = size * (1 if block_table is None else block_table.shape[-1])
    held = (
        np.full(B, whole if cache_seqlens is None else cache_seqlens)
        if one_length
        else port.readable("cache_seqlens", "batch")
    )
    first = np.zeros(B, int) if cache_leftpad is None else port.readable("cache_leftpad", "batch")
    if not ((first >= 0) & (first <= held)).all():
        raise check.value_error(f"cache_seqlens is {held}; expected at least the padding, {first}.")
    table, turned, caches = _table(port, held + L, len(k_cache), size), q, [k_cache, v_cache]
    if k is not None:
        positions = held[:, None] + np.arange(L)
        if rotary_cos is not None:
            # The original gives all queries one position unless they are masked.
            at = held[:, None] + np.arange(Lq) * (options.window != (None, None))
            turned, k = (
                _rotated(port, x, p, rotary_interleaved) for x, p in ((q, at), (k, positions))
            )
        index = np.take_along_axis(table, positions // size, axis=1), positions % size
        caches = [_written(port, old, index, new) for old, new in zip(caches, (k, v), strict=True)]
    ranges = batch_ranges(options.window, Lq, [Lq] * B, held + L - first, first)
    inputs = Inputs(turned, caches[0], caches[1], table=xp.array(table), ranges=xp.array(ranges))
    y, lse = dispatch.run(Call(OP, inputs, options, title=check.op))
    more = [xp.where(lse == -np.inf, np.inf, lse).swapaxes(1, 2)] if return_softmax_lse else []
    if k is not None:
        more += caches
    return (y.astype(q.dtype), *more) if more else y.astype(q.dtype)


def _refuse_extras(
    port: Port, dropout_p: float, alibi_slopes: Array | None, return_attn_probs: bool
) -> None:
    port.refuse(
        dropout_p=bool(dropout_p), alibi_slopes=alibi_slopes, return_attn_probs=return_attn_probs
    )


def _unstacked(port: Port, name: str, x: Array, layout: str) -> list[Array]:
    """The arrays that are stacked on the axis before the heads."""
    port.sizes |= {"two": 2, "three": 3}
    port.shapes(**{name: layout})
    return [x[..., index, :, :] for index in range(x.shape[-3])]


def _table(port: Port, lengths: HostArray, pages: int, size: int) -> HostArray:
    """Checked where it is used, and zero elsewhere. An unpaged cache has a page for each row."""
    table: HostArray = np.arange(len(lengths))[:, None]
    if port.arrays.get("cache_batch_idx") is not None:
        port.refuse(**{"cache_batch_idx with block_table": port.arrays["block_table"]})
        table = port.readable("cache_batch_idx", "batch")[:, None]
    if port.arrays["block_table"] is not None:
        table = port.readable("block_table", "batch blocks")
    port.check.count("the table's reach", table.size * size, 0, MAX_TOKENS)
    if ((lengths < 0) | (lengths > table.shape[1] * size)).any():
        raise port.check.value_error(
            f"rows of {lengths} keys do not fit in {table.shape[1] * size}."
        )
    table = np.where(np.arange(table.shape[1]) * size < lengths[:, None], table, 0)
    if ((table < 0) | (table >= max(pages, 1))).any():
        raise port.check.value_error(f"an index into the cache lies outside its {pages} entries.")
    return table.astype(np.int32)


def _rotated(port: Port, x: Array, positions: Array, interleaved: bool) -> Array:
    xp, sizes = port.xp, port.sizes
    if 2 * sizes["pairs"] > sizes["D"] or positions.max(initial=-1) >= sizes["positions"]:
        raise port.check.value_error("rotary_cos has too many channels or too few positions.")
    parts = [port.arrays[name][xp.array(positions)] for name in ("rotary_cos", "rotary_sin")]  # type: ignore[index]
    return rotate(xp, x, xp.stack(parts, axis=2).astype(xp.float32), interleaved)


def _written(port: Port, cache: Any, index: tuple[Array, Array], new: Any) -> Array:
    return with_entries(cache, tuple(map(port.xp.array, index)), new.astype(cache.dtype))
