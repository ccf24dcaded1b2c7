"""`mk.nn.Attention`."""

from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from mlxkernels.core.tracing import is_traced
from mlxkernels.kv.cache import KVCache
from mlxkernels.kv.layer_cache import AttentionCache
from mlxkernels.kv.rope import Rope, require_fit
from mlxkernels.lm.cache import caches
from mlxkernels.lm.cache.layer_call import within_lengths
from mlxkernels.nn.layer import Layer
from mlxkernels.nn.linear import Linear
from mlxkernels.ops.attention.api import attention
from mlxkernels.ops.attention.key_ranges import ClosedUp

_SPARE_TOKENS = 256  # that a window keeps at least, beyond those that it needs, for rollback


class Attention(Layer):
    """Causal softmax attention, as in Llama.

    Args:
        dims: The size of a token.
        num_heads: The query heads.
        num_kv_heads: The heads of keys and values, which divide `num_heads`. As many by default.
        head_dim: `dims // num_heads` by default.
        rope: Rotates queries and keys. Without it, they carry no positions.
        window: How many tokens a query sees, its own included. All earlier ones by default.
        qk_norm: Puts each head of the queries and keys through an RMS norm first, as in Qwen3.
        bias: Gives the four projections biases.
        eps: That of the norms.
    """

    def __init__(
        self,
        dims: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rope: Rope | None = None,
        window: int | None = None,
        qk_norm: bool = False,
        bias: bool = False,
        eps: float = 1e-6,
    ) -> None:
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        super().__init__(dims)
        self._require_sizes(num_heads=num_heads, num_kv_heads=kv_heads)
        check = self._check
        check.multiple("num_heads is {}", num_heads, "num_kv_heads={}", kv_heads)
        D = check.count("head_dim", dims // num_heads if head_dim is None else head_dim, least=1)
        if rope is not None:
            require_fit(check, rope, D)
        self._kv_heads, self._head_dim, self._rope = kv_heads, D, rope
        self._keys_before = None if window is None else check.count("window", window, least=1) - 1
        self.q_proj = Linear(dims, num_heads * D, bias=check.flag("bias", bias))
        self.k_proj, self.v_proj = (Linear(dims, kv_heads * D, bias=bias) for _ in range(2))
        self.o_proj = Linear(num_heads * D, dims, bias=bias)
        if check.flag("qk_norm", qk_norm):
            self.q_norm, self.k_norm = nn.RMSNorm(D, eps), nn.RMSNorm(D, eps)

    def make_cache(
        self, *, format: str = "bfloat16", page_size: int = 64, group_size: int | None = None
    ) -> AttentionCache:
        """An `mk.KVCache` with these options, for a batch of any size."""
        options: dict[str, Any] = {"kv_heads": self._kv_heads, "head_dim": self._head_dim}
        options.update(format=format, page_size=page_size, group_size=group_size, rope=self._rope)
        KVCache(0, **options)  # checks them now
        return AttentionCache(options, rows=0, keys_before=self._keys_before)

    def _forward(
        self, x: mx.array, mask: mx.array | None, cache: Any, offsets: mx.array | None
    ) -> mx.array:
        if cache is not None:
            self._check_cache(cache, x, mask)
            if (unpadded := cache.unpadded(x.shape[1])) is not None:
                mask = cast(mx.array, within_lengths(mask, mx.array(unpadded), x.shape[1]))
        if mask is None:
            return self._attend(x, cache, None, offsets)
        # Once the tokens have closed up, all padding lies after them, where no causal query looks.
        closed = ClosedUp(mx, mask)
        lengths = None if cache is None else self._check.counts("a length", mask.sum(axis=1))
        edges = None if offsets is None else _closed_offsets(closed, offsets)
        return closed.restored(self._attend(closed.tokens(x), cache, lengths, edges))

    def _check_cache(self, cache: object, x: mx.array, mask: mx.array | None) -> None:
        if type(cache) is not AttentionCache:  # a paged layer of mlx-lm's lacks our rotation
            raise self._wrong_cache(cache)
        if cache._keys_before not in (None, self._keys_before):
            raise self._check.value_error("this cache was made by a layer with another window.")
        if cache.lengths and len(cache.lengths) != len(x):
            raise self._check.value_error(
                f"x has {len(x)} rows; the cache has {len(cache.lengths)}."
            )
        if mask is not None and is_traced("mlx", [mask]):
            raise self._check.type_error(
                "mask is traced; a cache is filled outside transformations."
            )

    def _attend(
        self,
        x: mx.array,
        cache: AttentionCache | None,
        lengths: list[int] | None,
        offsets: mx.array | None,
    ) -> mx.array:
        q, k, v = (self._by_head(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if "q_norm" in self:
            q, k = self.q_norm(q), self.k_norm(k)
        window = self._keys_before, 0
        if cache is not None:  # it rotates the keys and queries itself
            cache.append(k, v, lengths, spare=max(caches.defaults.window, _SPARE_TOKENS))
            y = cache.pages.attend(q, lengths=lengths, window=window)
        else:
            if self._rope is not None:
                q = self._rope(q, cu_seqlens=offsets)
                k = self._rope(k, keys=True, cu_seqlens=offsets)
            y = attention(q, k, v, window=window, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        return self.o_proj(cast(mx.array, y).flatten(2))

    def _by_head(self, x: mx.array) -> mx.array:
        return x.reshape(*x.shape[:2], x.shape[2] // self._head_dim, self._head_dim)


def _closed_offsets(closed: ClosedUp, offsets: mx.array) -> mx.array:
    """The offsets of the closed-up sequences. The padding that follows them is one more."""
    return mx.concatenate([closed.positions(offsets[None])[0], offsets[-1:]])
