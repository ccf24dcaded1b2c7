"""What takes the place of `__call__` in mlx-lm's recurrent layers: projections around a layer op.

In a decode step `layer["name"]` takes the place of `layer.name`, which costs a microsecond more.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from mlxkernels.algorithms.layers import delta, mamba_convolution, mamba_scan
from mlxkernels.algorithms.layers import mamba2 as mamba2_layer
from mlxkernels.algorithms.layers.delta_inputs import Options
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import AnyOp
from mlxkernels.lm import rivals, ssd
from mlxkernels.rollback.recording import LayerCall, taps_of
from mlxkernels.rollback.replay_log import Operands

_PLAMO_LIMITS = 0.001, 100.0  # the defaults of mlx-lm's ssm_update
_X_THEN_Z = mamba_convolution.Options()


def _delta(
    layer: Any,
    op: AnyOp,
    options: Options,
    tokens: Sequence[Any],
    taps: Operands,
    norm: Any,
    mask: Array | None,
    cache: Any,
) -> Array:
    call = LayerCall(layer, tokens[0], mask, cache, rivals.rows)
    y = call.run(op, options, tokens, (*taps, layer["A_log"], layer["dt_bias"], norm["weight"]))
    call.finish()
    return y


def _taps_of_each(*convolutions: Any) -> Operands:
    return [x for conv in convolutions for x in taps_of(conv)]


def qwen3_5(self: Any, inputs: Array, mask: Array | None = None, cache: Any = None) -> Array:
    group, norm = self.sharding_group, self["norm"]
    if group is not None:
        inputs = importlib.import_module("mlx.nn.layers.distributed").sum_gradients(group)(inputs)
    tokens = [self[name](inputs) for name in ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")]
    options, taps = Options(self.num_k_heads, norm.eps), taps_of(self["conv1d"])
    y = self["out_proj"](_delta(self, delta.JOINED, options, tokens, taps, norm, mask, cache))
    return y if group is None else namespace("mlx").distributed.all_sum(y, group=group)


def qwen3_next(self: Any, inputs: Array, mask: Array | None = None, cache: Any = None) -> Array:
    tokens = self["in_proj_qkvz"](inputs), None, self["in_proj_ba"](inputs), None
    norm, taps = self["norm"], taps_of(self["conv1d"])
    options = Options(self.num_k_heads, norm.eps, interleaved=True)
    return self["out_proj"](_delta(self, delta.JOINED, options, tokens, taps, norm, mask, cache))


def olmo_hybrid(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    tokens = [
        self[name](x) for name in ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj")
    ]
    norm, taps = self["o_norm"], _taps_of_each(self["q_conv1d"], self["k_conv1d"], self["v_conv1d"])
    options = Options(self.num_k_heads, norm.eps, beta_scale=2.0 if self.allow_neg_eigval else 1.0)
    return self["o_proj"](_delta(self, delta.APART, options, tokens, taps, norm, mask, cache))


def bailing(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    tokens = [
        self[name](x) for name in ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_proj")
    ]
    norm, taps = self["o_norm"], _taps_of_each(self["q_conv1d"], self["k_conv1d"], self["v_conv1d"])
    options = Options(self.num_heads, norm.eps, silu_gate=False, lower_bound=self.lower_bound)
    return self["o_proj"](_delta(self, delta.APART, options, tokens, taps, norm, mask, cache))


def _kimi_gates(layer: Any, x: Array) -> list[Array]:
    """z, b and a."""
    z = layer["g_proj"](x) if "g_proj" in layer else layer["g_b_proj"](layer["g_a_proj"](x))
    return [z, layer["b_proj"](x), layer["f_b_proj"](layer["f_a_proj"](x))]


def kimi_linear(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    tokens = self["q_proj"](x), self["k_proj"](x), self["v_proj"](x), *_kimi_gates(self, x)
    taps = _taps_of_each(self["q_conv"]["conv"], self["k_conv"]["conv"], self["v_conv"]["conv"])
    norm = self["o_norm"]
    options = Options(self.num_heads, norm.eps, silu_gate=False)
    return self["o_proj"](_delta(self, delta.APART, options, tokens, taps, norm, mask, cache))


def kimi_k3(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    tokens = self["qkv_proj"](x), *_kimi_gates(self, x)
    norm, taps = self["o_norm"], taps_of(self["qkv_conv"]["conv"])
    options = Options(self.num_heads, norm.eps, silu_gate=False, lower_bound=self.lower_bound)
    return self["o_proj"](_delta(self, delta.JOINED, options, tokens, taps, norm, mask, cache))


def _mamba2(
    layer: Any,
    x: Array,
    mask: Array | None,
    cache: Any,
    norm_weight: Array | None,
    *norm_options: Any,
) -> Array:
    """`norm_options` are those that follow the limits in `mamba2.Options`."""
    call = LayerCall(layer, x, _within_lengths(mask, cache, x), cache, rivals.rows)
    limits = ssd.limits_of(*layer.time_step_limit)
    options = mamba2_layer.Options(layer.n_groups, *limits, *norm_options)
    parameters = (
        *taps_of(layer["conv1d"]),
        layer["A_log"],
        layer["D"],
        layer["dt_bias"],
        norm_weight,
    )
    y = call.run(mamba2_layer.OP, options, (layer["in_proj"](x),), parameters)
    call.finish()
    return layer["out_proj"](y)


def _within_lengths(mask: Array | None, cache: Any, x: Array) -> Array | None:
    if cache is None or cache.lengths is None:
        return mask
    return ssd.within_lengths(mask, cache.lengths, x.shape[1])


def mamba2(self: Any, hidden_states: Array, mask: Array | None, cache: Any = None) -> Array:
    """Granite's layer is the same."""
    norm = self["norm"]
    return _mamba2(self, hidden_states, mask, cache, norm["weight"], norm.eps)


def nemotron_h(self: Any, hidden_states: Array, mask: Array | None, cache: Any = None) -> Array:
    norm = self["norm"]
    groups = self.intermediate_size // norm.group_size
    return _mamba2(self, hidden_states, mask, cache, norm["weight"], norm.eps, groups)


def falcon_h1(
    self: Any, input_states: Array, cache: Any = None, mask: Array | None = None
) -> Array:
    if not self.mamba_rms_norm:
        return _mamba2(self, input_states, mask, cache, None)
    norm = self["norm"]
    options = norm.variance_epsilon, 1, norm.norm_before_gate
    return _mamba2(self, input_states, mask, cache, norm["weight"], *options)


def mamba(self: Any, x: Array, cache: Any) -> Array:
    return _mamba(
        self, x, cache, self.args.mixer_rms_eps if self.use_bcdt_rms else None, [None] * 3
    )


def jamba(self: Any, x: Array, cache: Any) -> Array:
    weights = [self[name]["weight"] for name in ("dt_layernorm", "b_layernorm", "c_layernorm")]
    return _mamba(self, x, cache, self["dt_layernorm"].eps, weights)


def _mamba(layer: Any, x: Array, cache: Any, eps: float | None, weights: Sequence[Any]) -> Array:
    """`weights` are those of the norms of dt, B and C. Without `eps` there are no norms."""
    mask = None if cache is None else cache.make_mask(x.shape[1])  # mlx-lm hands these layers none
    call, xz = LayerCall(layer, x, mask, cache, rivals.rows), layer["in_proj"](x)
    x = call.run(mamba_convolution.OP, _X_THEN_Z, (xz,), taps_of(layer["conv1d"]))
    projected = layer["x_proj"](x)
    dt, _ = projected.split([layer.time_step_rank], axis=2)
    if eps is not None:
        dt = namespace("mlx").fast.rms_norm(dt, weights[0], eps)
    tokens = x, xz, layer["dt_proj"](dt), projected
    parameters = layer["A_log"], layer["D"], None, *weights[1:]
    y = call.run(mamba_scan.OP, mamba_scan.Options(layer.ssm_state_size, eps), tokens, parameters)
    call.finish()
    return layer["out_proj"](y)


def plamo2(self: Any, hidden_states: Array, mask: Array | None = None, cache: Any = None) -> Array:
    heads, N, eps = self.num_heads, self.d_state, self.config.rms_norm_eps
    mask = _within_lengths(mask, cache, hidden_states)
    call = LayerCall(self, hidden_states, mask, cache, rivals.rows)
    xz, taps = self["in_proj"](hidden_states), taps_of(self["conv1d"])
    x = call.run(mamba_convolution.OP, mamba_convolution.Options(heads), (xz,), taps)
    projected = self["bcdt_proj"](x)
    dt = namespace("mlx").fast.rms_norm(
        projected.split([2 * N], axis=2)[1], self["dt_norm_weight"], eps
    )
    tokens = x, xz, self["dt_proj"](dt), projected
    parameters = [
        self[name] for name in ("A_log", "D", "dt_bias", "B_norm_weight", "C_norm_weight")
    ]
    y = call.run(
        mamba_scan.OP, mamba_scan.Options(N, eps, heads, *_PLAMO_LIMITS), tokens, parameters
    )
    call.finish()
    return self["out_proj"](y)
