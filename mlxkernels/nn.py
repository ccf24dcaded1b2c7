"""Layers for your own MLX model. Their parameters are named as in mlx-lm's.

Each maps `[B, T, dims]` to the same, as `layer(x, mask=None, cache=None, *, cu_seqlens=None)`.
"""

import importlib
import math
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from mlxkernels.core.checks import Checker, nan_unless_valid
from mlxkernels.core.tracing import is_traced
from mlxkernels.kv.cache import KVCache
from mlxkernels.kv.layer_cache import AttentionCache
from mlxkernels.kv.rope import Rope, require_fit
from mlxkernels.lm.cache import caches
from mlxkernels.lm.cache.modes import packed_offsets, set_to
from mlxkernels.lm.families import delta, mamba
from mlxkernels.ops.attention.api import attention
from mlxkernels.ops.attention.key_ranges import ClosedUp

__all__ = ["Attention", "GatedDeltaNet", "KimiDeltaAttention", "Mamba", "Mamba2"]


class _Layer(nn.Module):
    """The call that all layers share, and its checks."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        for name, size in sizes.items():
            self._check.count(name, size, least=1)
        self._dims = sizes["dims"]

    @property
    def _check(self) -> Checker:
        return Checker(type(self).__name__)

    def __call__(
        self,
        x: mx.array,
        mask: mx.array | None = None,
        cache: Any = None,
        *,
        cu_seqlens: mx.array | None = None,
    ) -> mx.array:
        """Mixes each token of `x`, `[B, T, dims]`, with those before it.

        Args:
            x: The tokens.
            mask: `[B, T]` bool. False marks a token that is not there, whatever it holds. Its
                neighbours close up over it, and its output is zero.
            cache: From `make_cache()`. It carries the past from one call to the next.
            cu_seqlens: `[sequences + 1]` integers that rise from 0 to T, with `B = 1` and no
                cache: independent sequences that are packed into one row.
        """
        if not isinstance(x, mx.array):
            raise self._check.type_error(
                f"x is a {type(x).__name__}; expected an MLX array. These layers are MLX modules."
            )
        if x.ndim != 3 or x.shape[2] != self._dims:
            raise self._check.value_error(f"x has shape {x.shape}; expected [B, T, {self._dims}].")
        if mask is None and cu_seqlens is None:
            return self._forward(x, None, cache, None)
        check, sizes = self._check, {"B": x.shape[0], "T": x.shape[1]}
        check.kind({"x": x}, {"mask": mask, "cu_seqlens": cu_seqlens})
        if mask is not None:
            check.shape("mask", mask, sizes, "B T")
            check.dtype("mask", mask, ["bool"])
        if cu_seqlens is None:
            return self._forward(x, mask, cache, None)
        if cache is not None:
            raise check.value_error(
                "cu_seqlens cannot go with a cache, which holds one sequence in each row. "
                "Pad the sequences to rows and give a mask instead."
            )
        y = self._forward(x, mask, None, check.packed("mlx", "cu_seqlens", cu_seqlens, sizes))
        (y,) = nan_unless_valid("mlx", cu_seqlens, x.shape[1], [y])
        return y


class _Recurrent(_Layer):
    """Convolutions, whose states are the cache's first slots, and then a recurrence."""

    _slots = 2

    def make_cache(self) -> Any:
        """mlx-lm's `ArraysCache`, which rolls back under `mk.patch()`. Without mlx-lm, a list."""
        try:
            cache = importlib.import_module("mlx_lm.models.cache").ArraysCache(self._slots)
        except ImportError:
            return [None] * self._slots
        caches.adopt(cache)
        return cache

    def _forward(
        self, x: mx.array, mask: mx.array | None, cache: Any, offsets: mx.array | None
    ) -> mx.array:
        if isinstance(cache, AttentionCache):
            raise self._check.type_error(_wrong_cache(cache))
        if mask is None and hasattr(cache, "make_mask"):
            mask = cache.make_mask(x.shape[1])
        if mask is not None and cache is None:  # or a NaN would reach the projections' gradients
            x = mx.where(mask[..., None], x, 0)
        if offsets is None:
            return self._mix(x, mask, cache)
        with set_to(packed_offsets, offsets):
            return self._mix(x, mask, cache)


def _wrong_cache(cache: object) -> str:
    return f"cache is a {type(cache).__name__}; expected one from this layer's make_cache()."


def _depthwise(channels: int, taps: int, bias: bool) -> nn.Conv1d:
    return nn.Conv1d(channels, channels, taps, groups=channels, bias=bias)


def _step_bias(count: int) -> mx.array:
    """After softplus, steps spread evenly in the logarithm from 0.001 to 0.1."""
    return mx.log(mx.expm1(mx.exp(mx.random.uniform(math.log(1e-3), math.log(1e-1), (count,)))))


class GatedDeltaNet(_Recurrent):
    """Qwen3.5's linear attention. `num_value_heads` is a multiple of `num_heads`, or else equal."""

    def __init__(
        self,
        dims: int,
        num_heads: int,
        *,
        num_value_heads: int | None = None,
        key_dim: int = 128,
        value_dim: int = 128,
        conv_size: int = 4,
        eps: float = 1e-6,
    ) -> None:
        heads = num_heads if num_value_heads is None else num_value_heads
        super().__init__(
            dims=dims,
            num_heads=num_heads,
            num_value_heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            conv_size=conv_size,
        )
        self._check.multiple("num_value_heads is {}", heads, "num_heads={}", num_heads)
        self.num_k_heads = num_heads
        channels = 2 * num_heads * key_dim + heads * value_dim
        self.in_proj_qkv = nn.Linear(dims, channels, bias=False)
        self.in_proj_z = nn.Linear(dims, heads * value_dim, bias=False)
        self.in_proj_b, self.in_proj_a = (nn.Linear(dims, heads, bias=False) for _ in range(2))
        self.conv1d = _depthwise(channels, conv_size, bias=False)
        self.A_log, self.dt_bias = mx.log(mx.random.uniform(1, 16, (heads,))), _step_bias(heads)
        self.norm = nn.RMSNorm(value_dim, eps)
        self.out_proj = nn.Linear(heads * value_dim, dims, bias=False)

    _mix = delta.unsharded_qwen3_5


class _ShortConvolution(nn.Module):
    """Holds the taps under the name that Kimi's weights give them."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.conv = _depthwise(channels, taps, bias=False)


class KimiDeltaAttention(_Recurrent):
    """Kimi Linear's delta rule, which has a decay for each key channel.

    With a negative `lower_bound`, a token's log decay is that bound times a sigmoid, as in Kimi K3.
    """

    _slots = 4

    def __init__(
        self,
        dims: int,
        num_heads: int,
        *,
        head_dim: int = 128,
        conv_size: int = 4,
        lower_bound: float | None = None,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(dims=dims, num_heads=num_heads, head_dim=head_dim, conv_size=conv_size)
        if lower_bound is not None and self._check.number("lower_bound", lower_bound) >= 0:
            raise self._check.value_error(
                f"lower_bound is {lower_bound}; expected a negative number, since it bounds the "
                "logarithm of a decay."
            )
        self.num_heads = num_heads
        self._lower_bound = None if lower_bound is None else float(lower_bound)
        inner = num_heads * head_dim
        for name in "qkv":
            self[f"{name}_proj"] = nn.Linear(dims, inner, bias=False)
            self[f"{name}_conv"] = _ShortConvolution(inner, conv_size)
        for name in "fg":  # the decay and the output's gate each go through a low rank
            self[f"{name}_a_proj"] = nn.Linear(dims, head_dim, bias=False)
            self[f"{name}_b_proj"] = nn.Linear(head_dim, inner, bias=False)
        self.b_proj = nn.Linear(dims, num_heads, bias=False)
        self.A_log = mx.log(mx.random.uniform(1, 16, (1, 1, num_heads, 1)))
        self.dt_bias = _step_bias(inner)
        if lower_bound is not None:  # a rate of 16 would start the sigmoid where it has no slope
            self.A_log = mx.zeros_like(self.A_log)
        self.o_norm = nn.RMSNorm(head_dim, eps)
        self.o_proj = nn.Linear(inner, dims, bias=False)

    def _mix(self, x: mx.array, mask: mx.array | None, cache: Any) -> Any:
        return delta.kimi(self, x, mask, cache, self._lower_bound)


class Mamba(_Recurrent):
    """Mamba's mixer, with `expand * dims` channels. `dt_rank` defaults to `dims / 16`."""

    def __init__(
        self,
        dims: int,
        *,
        state_size: int = 16,
        expand: int = 2,
        dt_rank: int | None = None,
        conv_size: int = 4,
    ) -> None:
        rank = -(-dims // 16) if dt_rank is None else dt_rank
        super().__init__(
            dims=dims, state_size=state_size, expand=expand, dt_rank=rank, conv_size=conv_size
        )
        channels, self.time_step_rank, self.ssm_state_size = expand * dims, rank, state_size
        self.in_proj = nn.Linear(dims, 2 * channels, bias=False)
        self.conv1d = _depthwise(channels, conv_size, bias=True)
        self.x_proj = nn.Linear(channels, rank + 2 * state_size, bias=False)
        self.dt_proj = nn.Linear(rank, channels)
        self.dt_proj.bias = _step_bias(channels)
        self.A_log = mx.tile(mx.log(mx.arange(1.0, state_size + 1)), (channels, 1))
        self.D = mx.ones(channels)
        self.out_proj = nn.Linear(channels, dims, bias=False)

    _mix = mamba.mixer


class Mamba2(_Recurrent):
    """Mamba-2's mixer. `groups` divides `num_heads`, and the norm spans all heads."""

    time_step_limit = 0.0, math.inf

    def __init__(
        self,
        dims: int,
        num_heads: int,
        *,
        head_dim: int = 64,
        state_size: int = 128,
        groups: int = 1,
        conv_size: int = 4,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(
            dims=dims,
            num_heads=num_heads,
            head_dim=head_dim,
            state_size=state_size,
            groups=groups,
            conv_size=conv_size,
        )
        self._check.multiple("num_heads is {}", num_heads, "groups={}", groups)
        inner, self.n_groups = num_heads * head_dim, groups
        channels = inner + 2 * groups * state_size
        self.in_proj = nn.Linear(dims, inner + channels + num_heads, bias=False)
        self.conv1d = _depthwise(channels, conv_size, bias=True)
        self.A_log, self.D = mx.log(mx.random.uniform(1, 16, (num_heads,))), mx.ones(num_heads)
        self.dt_bias = _step_bias(num_heads)
        self.norm = nn.RMSNorm(inner, eps)
        self.out_proj = nn.Linear(inner, dims, bias=False)

    _mix = mamba.mamba2


class Attention(_Layer):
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
        super().__init__(dims=dims, num_heads=num_heads, num_kv_heads=kv_heads)
        check = self._check
        check.multiple("num_heads is {}", num_heads, "num_kv_heads={}", kv_heads)
        D = check.count("head_dim", dims // num_heads if head_dim is None else head_dim, least=1)
        if rope is not None:
            require_fit(check, rope, D)
        self._kv_heads, self._head_dim, self._rope = kv_heads, D, rope
        self._keys_before = None if window is None else check.count("window", window, least=1) - 1
        self.q_proj = nn.Linear(dims, num_heads * D, bias=check.flag("bias", bias))
        self.k_proj, self.v_proj = (nn.Linear(dims, kv_heads * D, bias=bias) for _ in range(2))
        self.o_proj = nn.Linear(num_heads * D, dims, bias=bias)
        if check.flag("qk_norm", qk_norm):
            self.q_norm, self.k_norm = nn.RMSNorm(D, eps), nn.RMSNorm(D, eps)

    def make_cache(
        self, *, format: str = "bfloat16", page_size: int = 64, group_size: int | None = None
    ) -> AttentionCache:
        """An `mk.KVCache` with these options, for a batch of any size. It keeps every token."""
        options: dict[str, Any] = {"kv_heads": self._kv_heads, "head_dim": self._head_dim}
        options.update(format=format, page_size=page_size, group_size=group_size, rope=self._rope)
        KVCache(0, **options)  # checks them now
        return AttentionCache(options, rows=0)

    def _forward(
        self, x: mx.array, mask: mx.array | None, cache: Any, offsets: mx.array | None
    ) -> mx.array:
        if cache is not None:
            self._check_cache(cache, x, mask)
        if mask is None:
            return self._attend(x, cache, None, offsets)
        # Once the tokens have closed up, all padding lies after them, where no causal query looks.
        closed = ClosedUp(mx, mask)
        lengths = None if cache is None else self._check.counts("a length", mask.sum(axis=1))
        edges = None if offsets is None else _closed_offsets(closed, offsets)
        return closed.restored(self._attend(closed.tokens(x), cache, lengths, edges))

    def _check_cache(self, cache: object, x: mx.array, mask: mx.array | None) -> None:
        if type(cache) is not AttentionCache:  # a paged layer of mlx-lm's lacks our rotation
            raise self._check.type_error(_wrong_cache(cache))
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
            cache.append(k, v, lengths)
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
