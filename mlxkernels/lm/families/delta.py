"""What takes the place of `__call__` in gated delta layers: projections around a layer op.

In a decode step `layer["name"]` takes the place of `layer.name`, which costs a microsecond more.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.op import AnyOp
from mlxkernels.lm.cache.history import Operands
from mlxkernels.lm.cache.layer_call import LayerCall, taps_of
from mlxkernels.ops.layers import delta
from mlxkernels.ops.layers.delta_inputs import Options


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
    call = LayerCall(layer, tokens[0], mask, cache)
    y = call.run(op, options, tokens, (*taps, layer["A_log"], layer["dt_bias"], norm["weight"]))
    call.finish()
    return y


def _taps_of_each(*convolutions: Any) -> Operands:
    return [x for conv in convolutions for x in taps_of(conv)]


def unsharded_qwen3_5(layer: Any, x: Array, mask: Array | None, cache: Any) -> Array:
    tokens = [layer[name](x) for name in ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")]
    norm, taps = layer["norm"], taps_of(layer["conv1d"])
    options = Options(layer.num_k_heads, norm.eps)
    return layer["out_proj"](_delta(layer, delta.JOINED, options, tokens, taps, norm, mask, cache))


def qwen3_5(self: Any, inputs: Array, mask: Array | None = None, cache: Any = None) -> Array:
    if (group := self.sharding_group) is None:
        return unsharded_qwen3_5(self, inputs, mask, cache)
    inputs = importlib.import_module("mlx.nn.layers.distributed").sum_gradients(group)(inputs)
    y = unsharded_qwen3_5(self, inputs, mask, cache)
    return namespace("mlx").distributed.all_sum(y, group=group)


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
    return kimi(self, x, mask, cache, None)


def kimi(self: Any, x: Array, mask: Array | None, cache: Any, lower_bound: float | None) -> Array:
    tokens = self["q_proj"](x), self["k_proj"](x), self["v_proj"](x), *_kimi_gates(self, x)
    taps = _taps_of_each(self["q_conv"]["conv"], self["k_conv"]["conv"], self["v_conv"]["conv"])
    norm = self["o_norm"]
    options = Options(self.num_heads, norm.eps, silu_gate=False, lower_bound=lower_bound)
    return self["o_proj"](_delta(self, delta.APART, options, tokens, taps, norm, mask, cache))


def kimi_k3(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    tokens = self["qkv_proj"](x), *_kimi_gates(self, x)
    norm, taps = self["o_norm"], taps_of(self["qkv_conv"]["conv"])
    options = Options(self.num_heads, norm.eps, silu_gate=False, lower_bound=self.lower_bound)
    return self["o_proj"](_delta(self, delta.JOINED, options, tokens, taps, norm, mask, cache))


def in_vlm_qwen3_5(
    self: Any, inputs: Array, mask: Array | None = None, cache: Any = None
) -> Array | None:
    """mlx-vlm's own layer ignores a mask or a cache that was made for other rows."""
    window = None if cache is None else cache[0]
    if any(x is not None and len(x) != len(inputs) for x in (mask, window)):
        return None
    return unsharded_qwen3_5(self, inputs, mask, cache)
