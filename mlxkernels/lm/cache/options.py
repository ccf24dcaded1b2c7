"""`max_kv_size` and `kv_bits` for a model that makes its own caches.

mlx-lm ignores the first for such a model, and fails on the second at a sliding window.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlxkernels.lm.cache.caches import replaced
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


def quantizable(prompt_cache: Sequence[Any]) -> Iterator[Any]:
    """The layers that `kv_bits` is for. A model's own sliding window does not grow, and stays."""
    rotating = importlib.import_module("mlx_lm.models.cache").RotatingKVCache
    for layer in prompt_cache:
        is_pair = any(hasattr(part, "cache") for part in getattr(layer, "caches", ()))
        for part in layer.caches if is_pair else [layer]:  # keys beside a recurrent state
            is_own_window = type(part) is rotating and not part.keep  # unlike `max_kv_size`'s
            if hasattr(part, "to_quantized") and not is_own_window:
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
    old = list(quantizable(prompt_cache))
    stock(new := list(old), quantized_kv_start, kv_group_size, kv_bits)
    if changed := {id(a): b for a, b in zip(old, new, strict=True) if a is not b}:
        prompt_cache[:] = replaced(prompt_cache, None, lambda layer: changed.get(id(layer), layer))


def find() -> patch_targets.Site:
    module, generate = patch_targets.module("models.cache"), patch_targets.module("generate")
    changes = [
        *digests.replacing(module, "make_prompt_cache", _make_prompt_cache, "d5731d0d"),
        *digests.replacing(generate, "maybe_quantize_kv_cache", _maybe_quantize, "8508eb76"),
    ]
    return patch_targets.Site("max_kv_size and kv_bits reach a model's own caches", changes)
