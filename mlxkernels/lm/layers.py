"""Methods for mlx-lm's recurrent layers, where the convolution or the scan is written inline.

In a decode step `layer["name"]` takes the place of `layer.name`, which costs a microsecond more.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.algorithms import gated_delta as delta
from mlxkernels.algorithms import mamba as scans
from mlxkernels.algorithms import selective_scan
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm import gated_delta, ssd
from mlxkernels.rollback import recording
from mlxkernels.rollback.steps import convolve, decay_rates

_SOFTPLUS = scans.Options(dt_softplus=True)
_KIMI_INPUTS = ("q_proj", "q_conv"), ("k_proj", "k_conv"), ("v_proj", "v_conv")


def _convolve_cached(conv: Any, x: Array, cache: Any, slot: int, mask: Array | None) -> Any:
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
    return _convolve_cached(conv, x, cache_slot, slot_idx, recording.layer_mask())


def kimi_conv(
    self: Any, x: Array, state: Array | None, mask: Array | None, lengths: Array | None
) -> tuple[Array, Array]:
    if mask is None and lengths is not None:
        mask = ssd.within_lengths(None, lengths, x.shape[1])
    return convolve(self["conv"], x, state, mask)


def without_compiled_step(call: Callable[..., Array]) -> Callable[..., Array]:
    """Given no mask, Kimi K3 compiles its decode step on Metal, which hides its ops' inputs."""

    @functools.wraps(call)
    def wrapper(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
        mx = namespace("mlx")
        if mask is None and recording.is_noting() and mx.metal.is_available():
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


def _qwen(layer: Any, projected: Sequence[Any], mask: Array | None, cache: Any) -> Array:
    (qkv, z, b, a), Dk = projected, layer.head_k_dim
    mixed = _convolve_cached(layer["conv1d"], qkv, cache, 0, mask)
    B, T, _ = mixed.shape
    q, k, v = mixed.split([layer.key_dim, 2 * layer.key_dim], axis=2)
    q, k = q.reshape(B, T, layer.num_k_heads, Dk), k.reshape(B, T, layer.num_k_heads, Dk)
    v = v.reshape(B, T, layer.num_v_heads, layer.head_v_dim)
    gates = gated_delta.gates(layer["A_log"], a, layer["dt_bias"], b)
    inputs = delta.Inputs(q, k, v, *gates, None if cache is None else cache[1], mask)
    y, state = gated_delta.update_with_norms(inputs, Dk, layer.training)
    _advance(cache, state, y)
    return layer["out_proj"](layer["norm"](y, z.reshape(y.shape)).flatten(2))


def kimi_linear(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    (B, T, _), H, D = x.shape, self.num_heads, self.head_dim
    heads = B, T, H, D
    q, k, v = (
        _convolve_cached(self[conv]["conv"], self[project](x), cache, slot, mask).reshape(heads)
        for slot, (project, conv) in enumerate(_KIMI_INPUTS)
    )
    a, b = self["f_b_proj"](self["f_a_proj"](x)).reshape(heads), self["b_proj"](x)
    gates = gated_delta.gates(self["A_log"].reshape(H, 1), a, self["dt_bias"].reshape(H, D), b)
    inputs = delta.Inputs(q, k, v, *gates, None if cache is None else cache[3], mask)
    y, state = gated_delta.update_with_norms(inputs, D, self.training)
    _advance(cache, state, y, slot=3)
    gate = self["g_b_proj"](self["g_a_proj"](x)).reshape(heads)
    return self["o_proj"]((self["o_norm"](y) * namespace("mlx").sigmoid(gate)).flatten(2))


def mamba2(self: Any, hidden_states: Array, mask: Array | None, cache: Any = None) -> Array:
    """The kernel applies the gate itself, so that only a plain norm follows."""
    inner, width = self.intermediate_size, self.n_groups * self.ssm_state_size
    z, mixed, dt = self["in_proj"](hidden_states).split([inner, inner + self.conv_dim], axis=2)
    B, T, _ = z.shape
    if cache is not None and cache.lengths is not None:
        mask = ssd.within_lengths(mask, cache.lengths, T)
    mixed = _convolve_cached(self["conv1d"], mixed, cache, 0, mask)
    x, written, read = mixed.split([inner, inner + width], axis=2)
    heads, groups = (
        (B, T, self.num_heads, self.head_dim),
        (B, T, self.n_groups, self.ssm_state_size),
    )
    y, state = ssd.gated_update(
        *(x.reshape(heads), self["A_log"], written.reshape(groups), read.reshape(groups)),
        *(self["D"], dt, self["dt_bias"], None if cache is None else cache[1]),
        *(self["time_step_limit"], mask, z.reshape(heads)),
    )
    _advance(cache, state, y)
    return self["out_proj"](self["norm"](y.reshape(B, T, inner)))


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
    A = _kept_decay_rates(layer.A_log, cache if x.shape[1] == 1 else None)
    state = None if cache is None else cache[1]
    inputs = scans.Inputs(x, layer.dt_proj(dt), A, B, C, layer.D, z, state=state, mask=mask)
    y, state = recording.run(selective_scan.OP, inputs, _SOFTPLUS)
    _advance(cache, state, y)
    return layer.out_proj(y)


def _kept_decay_rates(A_log: Array, cache: Any) -> Array:
    """They cost as much as a step of the scan, so a cache keeps them for as long as it lives."""
    source, A = getattr(cache, "_mlxkernels_rates", (None, None))
    if A is None or source is not A_log:
        A = decay_rates(A_log)
        if cache is not None:
            cache._mlxkernels_rates = A_log, A
    return A


def _advance(cache: Any, state: Array, y: Array, slot: int = 1) -> None:
    if cache is not None:
        cache[slot] = state
        cache.advance(y.shape[1])
