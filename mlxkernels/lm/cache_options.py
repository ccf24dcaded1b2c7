"""`max_kv_size` and `kv_bits` for a model that makes its own caches.

mlx-lm ignores the first for such a model, and fails on the second at a sliding window.
"""

import importlib
from collections.abc import Callable
from typing import Any

from mlxkernels.lm import digests, patch_targets
from mlxkernels.lm.paged import replaced

_KEPT_TOKENS = 4  # at the start of the text, as in mlx-lm


def _make_prompt_cache(
    stock: Callable[..., list[Any]], model: Any, max_kv_size: int | None = None
) -> list[Any]:
    cache = stock(model, max_kv_size)
    if max_kv_size is None:
        return cache
    module = importlib.import_module("mlx_lm.models.cache")
    return replaced(
        cache, module.KVCache, lambda _: module.RotatingKVCache(max_kv_size, keep=_KEPT_TOKENS)
    )


def is_sliding_window(layer: Any) -> bool:
    """A model's own window. One that `max_kv_size` has made also keeps its first tokens."""
    rotating = importlib.import_module("mlx_lm.models.cache").RotatingKVCache
    return type(layer) is rotating and not layer.keep


def _maybe_quantize(
    stock: Callable[..., None], prompt_cache: list[Any], *args: Any, **kwargs: Any
) -> None:
    """A sliding window does not grow, and stays as it is."""
    layers = [None if is_sliding_window(layer) else layer for layer in prompt_cache]
    stock(layers, *args, **kwargs)
    for index, layer in enumerate(layers):
        if layer is not None and layer is not prompt_cache[index]:
            prompt_cache[index] = layer


def find() -> patch_targets.Site:
    module, generate = patch_targets.module("models.cache"), patch_targets.module("generate")
    digests.require_source(module, "make_prompt_cache", "d5731d0d")
    digests.require_source(generate, "maybe_quantize_kv_cache", "8508eb76")
    changes = [
        *patch_targets.in_place(module, "make_prompt_cache", _make_prompt_cache),
        *patch_targets.in_place(generate, "maybe_quantize_kv_cache", _maybe_quantize),
    ]
    return patch_targets.Site("max_kv_size and kv_bits reach a model's own caches", changes)
