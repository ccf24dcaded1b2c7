"""What takes the place of `__call__` in lightning attention.

Its recurrence is `h = exp(slope) * h + outer(k, v); y = scale * q @ h`. That is SSD with a time
step of 1 and a group for each head, in which v is x, k is B and q is C.
"""

from types import ModuleType
from typing import Any

from mlxkernels.core.arrays import Array, kind_of, namespace
from mlxkernels.lm.cache.history import Translation
from mlxkernels.lm.cache.layer_call import LayerCall
from mlxkernels.lm.patching import mlx_lm_private, patch_targets
from mlxkernels.lm.patching.patch_targets import Change
from mlxkernels.ops.common import mamba
from mlxkernels.ops.layers.common import by_head, flat
from mlxkernels.ops.ssd import declaration as ssd

_OPTIONS = mamba.Options()


def _transposed(state: Array) -> Array:
    """The libraries keep a state as [keys, values], and SSD the other way round."""
    return state.swapaxes(-1, -2)


def _as_ssd(
    q: Array, k: Array, v: Array, slopes: Array, state: Array | None, mask: Array | None
) -> mamba.Inputs[Array]:
    steps = namespace("mlx").ones(v.shape[:3])
    state = None if state is None else _transposed(state)
    return mamba.Inputs(v, steps, slopes, k, q, state=state, mask=mask)


_AS_SSD = Translation(_as_ssd, _transposed)


def bailing(
    self: Any, x: Array, mask: Array | None = None, cache: Any = None, offset: Any = 0
) -> Array:
    call, heads = LayerCall(self, x, mask, cache), self.num_attention_heads
    q, k, v = (by_head(part, heads) for part in self["query_key_value"](x).split(3, axis=2))
    if self.use_qk_norm:
        q, k = self["query_layernorm"](q), self["key_layernorm"](k)
    q, k = (self["rope"](part.swapaxes(1, 2), offset=offset).swapaxes(1, 2) for part in (q, k))
    y = call.run(ssd.OP, _OPTIONS, (q * self.scale, k, v), (self[mlx_lm_private.SLOPE],), _AS_SSD)
    call.finish()
    gate = namespace("mlx").sigmoid(self["g_proj"](x))
    return self["dense"](self["g_norm"](flat(y)) * gate)


def _attend(stock: Any, layer: Any, x: Array, mask: Any = None, cache: Any = None) -> Any:
    """mlx-vlm's model hands every lightning layer the offset of an attention layer's cache. In a
    batch that cache adds to the very array, which would shift the positions of all later layers.
    """
    if kind_of(getattr(cache, "offset", None)) == "mlx":
        cache.offset = cache.offset + 0
    return stock(layer, x, mask, cache)


def copying_the_offset(module: ModuleType) -> list[Change]:
    attention = patch_targets.class_in(module, "Attention")
    patch_targets.require_parameters(attention, "__call__", ["self", "x", "mask", "cache"])
    return [patch_targets.around(attention, "__call__", _attend)]
