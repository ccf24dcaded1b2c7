"""mlx-lm's store of prompts. Under the patch it asks only for what a cache can reach, since it
ignores what a trim returns. It may also have a folder behind it.
"""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from mlxkernels.lm.cache import caches, trimming
from mlxkernels.lm.cache.caches import history_of
from mlxkernels.lm.cache.modes import set_to
from mlxkernels.lm.cache.prefix_folder import PrefixFolder
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching import mlx_lm_private as private

_SETTINGS = "_mlxkernels_settings"  # an attribute of a store
_is_inserting = ContextVar("is_inserting", default=False)


class Settings(NamedTuple):
    """For the model whose prompts a store takes now."""

    folder: PrefixFolder | None = None
    key: str = ""  # of its files
    quantized_from: int = 0  # a quantized cache serves no prefix that is shorter


def configure(store: Any, settings: Settings) -> None:
    setattr(store, _SETTINGS, settings)


def _insert_cache(
    stock: Callable[..., None],
    store: Any,
    model: Any,
    tokens: list[int],
    prompt_cache: list[Any] | None,
    **options: Any,
) -> None:
    """A request that has failed leaves no cache."""
    if prompt_cache is None or not tokens:
        return
    folder, key, quantized_from = getattr(store, _SETTINGS, Settings())
    if folder is not None:
        folder.store(key, tokens, prompt_cache, quantized_from)
    # Told that a cache can be trimmed, the store would drop all its stored prefixes.
    with set_to(_is_inserting, True):
        stock(store, model, tokens, prompt_cache, **options)


def _is_quantized_trimmable(self: Any) -> bool:
    return not _is_inserting.get()


def _is_trimmable(self: Any) -> bool:
    return not _is_inserting.get() and history_of(self) is not None


def _trim_prompt_cache(stock: Callable[..., int], cache: Sequence[Any], num_tokens: int) -> int:
    return trimming.trim_all(cache, num_tokens)


def _fetch(stock: object, store: Any, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
    """A copy of the best stored cache or None, and the tokens that it lacks: at least one."""
    folder, key, quantized_from = getattr(store, _SETTINGS, Settings())
    cache, position = _from_memory(getattr(store, private.TRIE), model, tokens, quantized_from)
    if folder is not None:
        stored, reached = folder.fetch(key, tokens[:-1], beyond=position)
        if stored is not None and not _is_inside_image(tokens, reached):
            store.insert_cache(model, tokens[:reached], stored, cache_type="user")
            cache, position = copy.deepcopy(stored), reached
    if cache is not None:
        caches.remember(cache, [x for x in tokens[:position] if x >= 0])
    return cache, tokens[position:]


def _from_memory(
    trie: Any, model: Any, tokens: list[int], quantized_from: int
) -> tuple[list[Any] | None, int]:
    found, options = trie.search(model, tokens[:-1]), []
    for key in filter(None, (found.exact, found.shorter, found.longer)):
        cache = trie.get(model, key).prompt_cache
        shared = found.common_prefix if key is found.longer else len(key)
        position = trimming.latest_prefix(cache, len(key), shared)
        is_too_early = position < quantized_from and trimming.is_quantized(cache)
        if position and not is_too_early and not _is_inside_image(tokens, position):
            options.append((position, len(key), cache))
    if not options:
        return None, 0
    position, length, cache = max(options, key=lambda option: option[0])
    cache = copy.deepcopy(cache)
    trimming.cut(cache, length, position)
    return cache, position


def _is_inside_image(tokens: list[int], position: int) -> bool:
    """The server files an image as a run of one negative token, and cannot start inside it."""
    return tokens[position - 1] == tokens[position] < 0


def find() -> patch_targets.Site:
    module = patch_targets.module("models.cache")
    arrays = patch_targets.class_in(module, "ArraysCache")
    store = patch_targets.class_in(module, "LRUPromptCache")
    digests.require_source(module, "ArraysCache", "8d73b33a")
    changes = [
        *caches.changes(arrays),
        (arrays, "is_trimmable", _is_trimmable),
        (module.QuantizedKVCache, "is_trimmable", _is_quantized_trimmable),
        (arrays, "trim", trimming.trim_layer),
        *digests.replacing(module, "trim_prompt_cache", _trim_prompt_cache, "d04262a7"),
        *digests.replacing(store, "fetch_nearest_cache", _fetch, "785798af"),
        *digests.replacing(store, "insert_cache", _insert_cache, "599d264b"),
    ]
    return patch_targets.Site(
        "recurrent caches roll back, for speculative decoding and prefix reuse", changes
    )
