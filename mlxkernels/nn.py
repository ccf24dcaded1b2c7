"""Recurrent layers for your own MLX model. Their parameters are named as in mlx-lm's.

Each maps `[B, T, dims]` to the same, as `layer(x, mask=None, cache=None)`. `mask` is `[B, T]` bool,
and a cache from `layer.make_cache()` carries the state from one call to the next.
"""

import importlib
import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxkernels.algorithms.layers import delta, delta_inputs, mamba2, mamba_convolution, mamba_scan
from mlxkernels.core.checks import Checker
from mlxkernels.rollback import caches
from mlxkernels.rollback.recording import LayerCall, taps_of

__all__ = ["GatedDeltaNet", "Mamba", "Mamba2"]


class _Recurrent(nn.Module):
    """A convolution, whose state is the cache's first slot, and then a recurrence."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        for name, size in sizes.items():
            self._check.count(name, size, least=1)
        self._dims = sizes["dims"]

    @property
    def _check(self) -> Checker:
        return Checker(type(self).__name__)

    def make_cache(self) -> Any:
        """mlx-lm's `ArraysCache`, which rolls back under `mk.patch()`. Without mlx-lm, a list."""
        try:
            cache = importlib.import_module("mlx_lm.models.cache").ArraysCache(2)
        except ImportError:
            return [None, None]
        caches.adopt(cache)
        return cache

    def __call__(self, x: mx.array, mask: mx.array | None = None, cache: Any = None) -> mx.array:
        if x.ndim != 3 or x.shape[2] != self._dims:
            raise self._check.value_error(f"x has shape {x.shape}; expected [B, T, {self._dims}].")
        if mask is None and hasattr(cache, "make_mask"):
            mask = cache.make_mask(x.shape[1])
        call = LayerCall(self, x, mask, cache)
        y = self._mix(call, x)
        call.finish()
        return self.out_proj(y)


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
        self._key_heads = num_heads
        channels = 2 * num_heads * key_dim + heads * value_dim
        self.in_proj_qkv = nn.Linear(dims, channels, bias=False)
        self.in_proj_z = nn.Linear(dims, heads * value_dim, bias=False)
        self.in_proj_b, self.in_proj_a = (nn.Linear(dims, heads, bias=False) for _ in range(2))
        self.conv1d = _depthwise(channels, conv_size, bias=False)
        self.A_log, self.dt_bias = mx.log(mx.random.uniform(1, 16, (heads,))), _step_bias(heads)
        self.norm = nn.RMSNorm(value_dim, eps)
        self.out_proj = nn.Linear(heads * value_dim, dims, bias=False)

    def _mix(self, call: LayerCall, x: mx.array) -> mx.array:
        tokens = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)
        parameters = *taps_of(self.conv1d), self.A_log, self.dt_bias, self.norm.weight
        options = delta_inputs.Options(self._key_heads, self.norm.eps)
        return call.run(delta.JOINED, options, tokens, parameters)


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
        channels, self._rank = expand * dims, rank
        self.in_proj = nn.Linear(dims, 2 * channels, bias=False)
        self.conv1d = _depthwise(channels, conv_size, bias=True)
        self.x_proj = nn.Linear(channels, rank + 2 * state_size, bias=False)
        self.dt_proj = nn.Linear(rank, channels)
        self.dt_proj.bias = _step_bias(channels)
        self.A_log, self.D = (
            mx.tile(mx.log(mx.arange(1.0, state_size + 1)), (channels, 1)),
            mx.ones(channels),
        )
        self.out_proj = nn.Linear(channels, dims, bias=False)

    def _mix(self, call: LayerCall, x: mx.array) -> mx.array:
        xz = self.in_proj(x)
        x = call.run(mamba_convolution.OP, mamba_convolution.Options(), [xz], taps_of(self.conv1d))
        projected = self.x_proj(x)
        tokens = x, xz, self.dt_proj(projected[..., : self._rank]), projected
        options = mamba_scan.Options(self.A_log.shape[1])
        return call.run(mamba_scan.OP, options, tokens, [self.A_log, self.D, None, None, None])


class Mamba2(_Recurrent):
    """Mamba-2's mixer. `groups` divides `num_heads`, and the norm spans all heads."""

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
        inner, self._groups = num_heads * head_dim, groups
        channels = inner + 2 * groups * state_size
        self.in_proj = nn.Linear(dims, inner + channels + num_heads, bias=False)
        self.conv1d = _depthwise(channels, conv_size, bias=True)
        self.A_log, self.D = mx.log(mx.random.uniform(1, 16, (num_heads,))), mx.ones(num_heads)
        self.dt_bias = _step_bias(num_heads)
        self.norm = nn.RMSNorm(inner, eps)
        self.out_proj = nn.Linear(inner, dims, bias=False)

    def _mix(self, call: LayerCall, x: mx.array) -> mx.array:
        parameters = *taps_of(self.conv1d), self.A_log, self.D, self.dt_bias, self.norm.weight
        options = mamba2.Options(self._groups, eps=self.norm.eps)
        return call.run(mamba2.OP, options, [self.in_proj(x)], parameters)
