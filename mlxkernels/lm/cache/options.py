"""`max_kv_size` and `kv_bits` for a model that makes its own caches.

mlx-lm ignores the first for such a model, and fails on the second at a sliding window.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlxkernels.lm.cache.paged import replaced
from mlxkernels.lm.patching import digests, patch_targets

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


def quantizable(prompt_cache: Sequence[Any]) -> Iterator[Any]:
    """The layers that `kv_bits` is for. A sliding window does not grow, and stays as it is."""
    for layer in prompt_cache:
        is_pair = any(hasattr(part, "cache") for part in getattr(layer, "caches", ()))
        for part in layer.caches if is_pair else [layer]:  # keys beside a recurrent state
            if hasattr(part, "to_quantized") and not is_sliding_window(part):
                yield part


def _maybe_quantize(
    stock: Callable[..., None],
    prompt_cache: list[Any],
    quantized_kv_start: int,
    kv_group_size: int,
    kv_bits: int | None,
) -> None:
    if kv_bits is None:
        return
    for old in list(quantizable(prompt_cache)):
        new = [old]
        stock(new, quantized_kv_start, kv_group_size, kv_bits)
        if new[0] is not old:
            _replace(prompt_cache, old, new[0])


def _replace(prompt_cache: list[Any], old: Any, new: Any) -> None:
    for index, layer in enumerate(prompt_cache):
        if layer is old:
            prompt_cache[index] = new
        elif hasattr(layer, "caches"):
            layer.caches = tuple(new if part is old else part for part in layer.caches)


def find() -> patch_targets.Site:
    module, generate = patch_targets.module("models.cache"), patch_targets.module("generate")
    digests.require_source(module, "make_prompt_cache", "d5731d0d")
    digests.require_source(generate, "maybe_quantize_kv_cache", "8508eb76")
    changes = [
        *patch_targets.in_place(module, "make_prompt_cache", _make_prompt_cache),
        *patch_targets.in_place(generate, "maybe_quantize_kv_cache", _maybe_quantize),
    ]
    return patch_targets.Site("max_kv_size and kv_bits reach a model's own caches", changes)
