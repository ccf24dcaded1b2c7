"""Stand-ins for the layers that mlx-lm's Gemma models spell out in plain MLX ops."""

import functools
import importlib
from typing import Any

from mlxkernels.core.arrays import Array, dtype_name, namespace
from mlxkernels.lm.dense.functions import ACTIVATIONS, gated_norm
from mlxkernels.lm.dense.standing_in import Ours, is_rows, natively, stand_in
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching.patch_targets import MLX_LM, Finder, Site
from mlxkernels.ops.attention.declaration import OP
from mlxkernels.ops.attention.inputs import Inputs, Options
from mlxkernels.ops.rowwise import norm


def _mlp(function: str, self: Any, x: Array) -> Array:
    """The GELU and its product take one pass."""
    gate, up = self.gate_proj(x), self.up_proj(x)
    gated = gated_norm(norm.Inputs(up, gate), norm.Options(gate=function))
    if gated is None:
        gated = getattr(importlib.import_module("mlx.nn"), ACTIVATIONS[function])(gate) * up
    return self.down_proj(gated)


def _capped_attention(self: Any, x: Array, mask: Any = None, cache: Any = None) -> Any:
    """Gemma 2 caps its scores, which MLX's own attention cannot."""
    if mask is not None and not _is_boolean_for_all_heads(mask):
        return None
    mx, (B, T, _), cap = namespace("mlx"), x.shape, self.attn_logit_softcapping
    q, k, v = (
        project(x).reshape(B, T, -1, self.head_dim).swapaxes(1, 2)
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    q, k = (self.rope(y, offset=0 if cache is None else cache.offset) for y in (q, k))
    if cache is not None:
        k, v = cache.update_and_fetch(k, v)
    seen = None if mask is None else mx.broadcast_to(mask, (B, 1, T, k.shape[2])).squeeze(1)
    inputs = Inputs(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), seen=seen)
    if results := natively(OP, inputs, Options(self.scale, softcap=cap)):
        return self.o_proj(results[0].reshape(B, T, -1))
    # The cache has taken the new keys, so the call can no longer go to mlx-lm's code.
    k, v = (mx.repeat(y, self.repeats, axis=1) for y in (k, v))
    scores = cap * mx.tanh(q * self.scale @ k.swapaxes(2, 3) / cap)
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    y = mx.softmax(scores, axis=-1, precise=True) @ v
    return self.o_proj(y.swapaxes(1, 2).reshape(B, T, -1))


def _is_boolean_for_all_heads(mask: Any) -> bool:
    is_shared = is_rows(mask) and (mask.ndim == 2 or (mask.ndim == 4 and mask.shape[1] == 1))
    return is_shared and dtype_name(mask) == "bool"


def _find(model: str, name: str, digest: str, ours: Ours) -> Site:
    layer = patch_targets.class_in(patch_targets.module(f"models.{model}"), name)
    digests.require_source(layer, "__call__", digest)
    changes = [(layer, "__call__", stand_in(layer.__call__, ours))]
    return Site(f"on a CPU, the {name} of {model} runs on C++ kernels", changes)


# The model, the class, the digest of its `__call__`, and our function.
_LAYERS: list[tuple[str, str, str, Ours]] = [
    ("gemma", "MLP", "e445a4fa", functools.partial(_mlp, "gelu")),
    ("gemma2", "MLP", "f8e0762b", functools.partial(_mlp, "gelu_tanh")),
    ("gemma2", "Attention", "d8168244", _capped_attention),
    ("gemma3_text", "MLP", "f8e0762b", functools.partial(_mlp, "gelu_tanh")),
]
FINDERS = [Finder(f"{MLX_LM}.models.{row[0]}", functools.partial(_find, *row)) for row in _LAYERS]
