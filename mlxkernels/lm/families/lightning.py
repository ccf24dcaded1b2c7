"""What takes the place of `__call__` in lightning attention."""

import functools
import sys
from types import ModuleType
from typing import Any

from mlxkernels.core.arrays import Array, kind_of, namespace
from mlxkernels.lm.cache.history import Translation
from mlxkernels.lm.cache.layer_call import LayerCall
from mlxkernels.lm.cache.modes import packed_offsets
from mlxkernels.lm.patching import mlx_lm_private, patch_targets
from mlxkernels.lm.patching.patch_targets import Change
from mlxkernels.ops.layers import lightning
from mlxkernels.ops.layers.common import by_head, flat
from mlxkernels.ops.rowwise import rope

_MOST_LISTED = 64  # positions


def _transposed(state: Array) -> Array:
    """The libraries keep a state as [keys, values], and the op the other way round."""
    return state.swapaxes(-1, -2)


def _as_inputs(*arrays: Any) -> lightning.Inputs[Array]:
    *others, state, mask = arrays
    return lightning.Inputs._make((*others, None if state is None else _transposed(state), mask))


_TRANSPOSING = Translation(_as_inputs, _transposed)


@functools.lru_cache(maxsize=1)  # every layer of a model asks for the same ones
def _listed_positions(offset: int, B: int, T: int) -> Any:
    return namespace("mlx").array([list(range(offset, offset + T))] * B)


def _positions(offset: Any, B: int, T: int) -> Array:
    """A step makes them on the host if it can, which takes no launch."""
    if isinstance(offset, int) and B * T <= _MOST_LISTED:
        return _listed_positions(offset, B, T)
    mx = namespace("mlx")
    first = mx.array(offset).astype(mx.int32).reshape(-1, 1)
    return mx.broadcast_to(first if T == 1 else first + mx.arange(T), (B, T))


def _prepared_outside(self: Any, projected: Array, offset: Any) -> Array:
    """The layer's own parts norm and turn q and k, for a RoPE that the op does not know."""
    mx = namespace("mlx")
    q, k, v = (by_head(x, self.num_attention_heads) for x in mx.split(projected, 3, axis=2))
    if self.use_qk_norm:
        q, k = self["query_layernorm"](q), self["key_layernorm"](k)
    q, k = (self["rope"](x.swapaxes(1, 2), offset=offset).swapaxes(1, 2) for x in (q, k))
    return flat(mx.concatenate([q, k, v], axis=2))


def bailing(
    self: Any, x: Array, mask: Array | None = None, cache: Any = None, offset: Any = 0
) -> Array:
    call, (B, T, _) = LayerCall(self, x, mask, cache), x.shape
    projected, norm, turn = self["query_key_value"](x), self["g_norm"], self["rope"]
    q_weight, k_weight, head_eps, has_one_eps = None, None, 0.0, True
    if self.use_qk_norm:
        of_q, of_k = self["query_layernorm"], self["key_layernorm"]
        q_weight, k_weight, head_eps = of_q["weight"], of_k["weight"], of_q.eps
        has_one_eps = of_k.eps == head_eps
    # Packed sequences start their positions anew, in a hook of the layer's own RoPE.
    if has_one_eps and packed_offsets.get() is None and type(turn) is sys.modules["mlx.nn"].RoPE:
        rotation = rope.Options(turn.dims, turn.traditional, turn.base, turn.scale)
    else:
        projected = _prepared_outside(self, projected, offset)
        q_weight = k_weight = rotation = None
    options = lightning.Options(self.scale, norm.groups, norm.eps, head_eps, rotation)
    tokens = projected, self["g_proj"](x), _positions(offset, B, T)
    parameters = self[mlx_lm_private.SLOPE], q_weight, k_weight, norm["weight"]
    y = call.run(lightning.OP, options, tokens, parameters, _TRANSPOSING)
    call.finish()
    return self["dense"](y)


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
