"""Methods for mlx-lm's recurrent layers, where the convolution or the scan is written inline."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels._arrays import Array, namespace
from mlxkernels.lm import recording
from mlxkernels.ops.causal_conv1d import causal_conv1d
from mlxkernels.ops.selective_scan import selective_scan


def convolve(conv: Any, x: Array, state: Array | None, mask: Array | None) -> tuple[Array, Array]:
    """`conv` is a depthwise `nn.Conv1d`, whose weight is [C, K, 1]."""
    fixed = {"weight": conv.weight.squeeze(2), "bias": conv.get("bias"), "activation": "silu"}
    return recording.run(causal_conv1d, {"x": x}, state, mask, **fixed)


def _convolve_cached(conv: Any, x: Array, cache: Any, slot: int, mask: Array | None) -> Array:
    if cache is None:
        return convolve(conv, x, None, mask)[0]
    if mask is None and cache.lengths is not None:
        mask = cache.make_mask(x.shape[1])
    y, cache[slot] = convolve(conv, x, cache[slot], mask)
    return y


def ssd_conv(self: Any, conv_input: Array, cache: Any, mask: Array | None) -> Array:
    return _convolve_cached(self.conv1d, conv_input, cache, 0, mask)


def bailing_conv(
    self: Any, x: Array, conv: Any, cache: Any, cache_index: int, mask: Array | None
) -> Array:
    return _convolve_cached(conv, x, cache, cache_index, mask)


def olmo_conv(
    self: Any, x: Array, conv: Any, conv_state: Array | None, cache_slot: Any, slot_idx: int
) -> Array:
    return _convolve_cached(conv, x, cache_slot, slot_idx, recording.current.mask)


def kimi_conv(
    self: Any, x: Array, state: Array | None, mask: Array | None, lengths: Array | None
) -> tuple[Array, Array]:
    if mask is None and lengths is not None:
        mask = namespace("mlx").arange(x.shape[1]) < lengths[:, None]
    return convolve(self.conv, x, state, mask)


def without_compiled_step(call: Callable[..., Array]) -> Callable[..., Array]:
    """Given no mask, Kimi K3 compiles its decode step on Metal, which hides its ops' inputs."""

    @functools.wraps(call)
    def wrapper(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
        mx = namespace("mlx")
        if mask is None and recording.current.history and mx.metal.is_available():
            mask = mx.ones(x.shape[:2], mx.bool_)
        return call(self, x, mask, cache)

    return wrapper


def qwen3_5(self: Any, inputs: Array, mask: Array | None = None, cache: Any = None) -> Array:
    group = self.sharding_group
    if group is not None:
        inputs = importlib.import_module("mlx.nn.layers.distributed").sum_gradients(group)(inputs)
    projections = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
    y = _qwen(self, [project(inputs) for project in projections], mask, cache)
    return y if group is None else namespace("mlx").distributed.all_sum(y, group=group)


def qwen3_next(self: Any, inputs: Array, mask: Array | None = None, cache: Any = None) -> Array:
    packed = self.in_proj_qkvz(inputs), self.in_proj_ba(inputs)
    *qkv, z, b, a = self.fix_query_key_value_ordering(*packed)
    joined = namespace("mlx").concatenate([x.flatten(2) for x in qkv], axis=2)
    return _qwen(self, [joined, z, b, a], mask, cache)


def _qwen(layer: Any, projected: Sequence[Array], mask: Array | None, cache: Any) -> Array:
    stock, (qkv, z, b, a) = importlib.import_module("mlx_lm.models.gated_delta"), projected
    mixed = _convolve_cached(layer.conv1d, qkv, cache, 0, mask)
    q, k, v = mixed.split([layer.key_dim, 2 * layer.key_dim], axis=2)
    q, k = (x.reshape(*x.shape[:2], -1, layer.head_k_dim) for x in (q, k))
    y, state = stock.gated_delta_update(
        *stock.normalize_qk(q, k, inv_scale=layer.head_k_dim**-0.5, eps=1e-6),
        v.reshape(*v.shape[:2], -1, layer.head_v_dim),
        *(a, b, layer.A_log, layer.dt_bias, None if cache is None else cache[1], mask),
    )
    _advance(cache, state, y)
    return layer.out_proj(layer.norm(y, z.reshape(y.shape)).flatten(2))


def mamba(self: Any, x: Array, cache: Any) -> Array:
    norm = functools.partial(
        namespace("mlx").fast.rms_norm, weight=None, eps=self.args.mixer_rms_eps
    )
    return _mamba(self, x, cache, [norm if self.use_bcdt_rms else lambda x: x] * 3)


def jamba(self: Any, x: Array, cache: Any) -> Array:
    return _mamba(self, x, cache, [self.dt_layernorm, self.b_layernorm, self.c_layernorm])


def _mamba(layer: Any, x: Array, cache: Any, norms: Sequence[Callable[[Array], Array]]) -> Array:
    """Stock mlx-lm hands these layers no mask, so it comes from the cache."""
    rank = layer.time_step_rank
    mask = None if cache is None else cache.make_mask(x.shape[1])
    x, z = layer.in_proj(x).split(2, axis=2)
    x = _convolve_cached(layer.conv1d, x, cache, 0, mask)
    parts = layer.x_proj(x).split([rank, rank + layer.ssm_state_size], axis=2)
    dt, B, C = (norm(part) for norm, part in zip(norms, parts, strict=True))
    tokens = {"x": x, "dt": layer.dt_proj(dt), "B": B, "C": C, "z": z}
    y, state = recording.run(
        *(selective_scan, tokens, None if cache is None else cache[1], mask),
        A=_decay_rates(layer.A_log, cache if x.shape[1] == 1 else None),
        D=layer.D,
        dt_softplus=True,
    )
    _advance(cache, state, y)
    return layer.out_proj(y)


def _decay_rates(A_log: Array, cache: Any) -> Array:
    """They cost as much as a step of the scan, so a cache keeps them for as long as it lives."""
    source, A = getattr(cache, "_mlxkernels_rates", (None, None))
    if source is not A_log:
        A = -namespace("mlx").exp(A_log.astype(namespace("mlx").float32))
        if cache is not None:
            cache._mlxkernels_rates = A_log, A
    return A


def _advance(cache: Any, state: Array, y: Array) -> None:
    if cache is not None:
        cache[1] = state
        cache.advance(y.shape[1])
