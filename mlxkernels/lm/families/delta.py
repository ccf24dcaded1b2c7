"""What takes the place of `__call__` in gated delta layers: projections around a layer op.

In a decode step `layer["name"]` takes the place of `layer.name`, which costs a microsecond more.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.cache.layer_call import LayerCall, taps_of
from mlxkernels.ops.layers import delta
from mlxkernels.ops.layers.delta_inputs import Options


def _delta(
    layer: Any, options: Options, tokens: Sequence[Any], convs: Sequence[Any], mask: Any, cache: Any
) -> Array:
    """All that follows the first projections. q, k and v have one convolution, or one each."""
    norm, output = ("norm", "out_proj") if "conv1d" in layer else ("o_norm", "o_proj")
    taps = [x for conv in convs for x in taps_of(conv)]
    parameters = *taps, layer["A_log"], layer["dt_bias"], layer[norm]["weight"]
    call = LayerCall(layer, tokens[0], mask, cache)
    y = call.run(delta.JOINED if len(convs) == 1 else delta.APART, options, tokens, parameters)
    call.finish()
    return layer[output](y)


def unsharded_qwen3_5(layer: Any, x: Array, mask: Array | None, cache: Any) -> Array:
    tokens = [layer[name](x) for name in ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")]
    options = Options(layer.num_k_heads, layer["norm"].eps)
    return _delta(layer, options, tokens, [layer["conv1d"]], mask, cache)


def qwen3_5(self: Any, inputs: Array, mask: Array | None = None, cache: Any = None) -> Array:
    if (group := self.sharding_group) is None:
        return unsharded_qwen3_5(self, inputs, mask, cache)
    inputs = importlib.import_module("mlx.nn.layers.distributed").sum_gradients(group)(inputs)
    y = unsharded_qwen3_5(self, inputs, mask, cache)
    return namespace("mlx").distributed.all_sum(y, group=group)


def qwen3_next(self: Any, inputs: Array, mask: Array | None = None, cache: Any = None) -> Array:
    tokens = self["in_proj_qkvz"](inputs), None, self["in_proj_ba"](inputs), None
    options = Options(self.num_k_heads, self["norm"].eps, interleaved=True)
    return _delta(self, options, tokens, [self["conv1d"]], mask, cache)


def _apart(layer: Any, options: Options, decay: str, x: Array, mask: Any, cache: Any) -> Array:
    """`decay` names the projection that gives a."""
    tokens = [layer[name](x) for name in ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", decay)]
    convs = layer["q_conv1d"], layer["k_conv1d"], layer["v_conv1d"]
    return _delta(layer, options, tokens, convs, mask, cache)


def olmo_hybrid(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    scale = 2.0 if self.allow_neg_eigval else 1.0
    options = Options(self.num_k_heads, self["o_norm"].eps, beta_scale=scale)
    return _apart(self, options, "a_proj", x, mask, cache)


def _kimi_options(layer: Any, lower_bound: float | None) -> Options:
    return Options(layer.num_heads, layer["o_norm"].eps, silu_gate=False, lower_bound=lower_bound)


def bailing(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    return _apart(self, _kimi_options(self, self.lower_bound), "f_proj", x, mask, cache)


def _kimi_gates(layer: Any, x: Array) -> list[Array]:
    """z, b and a."""
    z = layer["g_proj"](x) if "g_proj" in layer else layer["g_b_proj"](layer["g_a_proj"](x))
    return [z, layer["b_proj"](x), layer["f_b_proj"](layer["f_a_proj"](x))]


def kimi_linear(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    return kimi(self, x, mask, cache, None)


def kimi(self: Any, x: Array, mask: Array | None, cache: Any, lower_bound: float | None) -> Array:
    tokens = self["q_proj"](x), self["k_proj"](x), self["v_proj"](x), *_kimi_gates(self, x)
    convs = self["q_conv"]["conv"], self["k_conv"]["conv"], self["v_conv"]["conv"]
    return _delta(self, _kimi_options(self, lower_bound), tokens, convs, mask, cache)


def kimi_k3(self: Any, x: Array, mask: Array | None = None, cache: Any = None) -> Array:
    tokens, convs = (self["qkv_proj"](x), *_kimi_gates(self, x)), [self["qkv_conv"]["conv"]]
    return _delta(self, _kimi_options(self, self.lower_bound), tokens, convs, mask, cache)


def in_vlm_qwen3_5(
    self: Any, inputs: Array, mask: Array | None = None, cache: Any = None
) -> Array | None:
    """mlx-vlm's own layer ignores a mask or a cache that was made for other rows."""
    window = None if cache is None else cache[0]
    if any(x is not None and len(x) != len(inputs) for x in (mask, window)):
        return None
    return unsharded_qwen3_5(self, inputs, mask, cache)
