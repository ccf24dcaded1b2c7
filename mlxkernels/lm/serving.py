"""Where mlx-lm trims caches: speculative decoding, and the server's store of prompts.

Both ignore what a trim returns. So the store asks only for what a cache can reach, and speculation
gets a window that is wide enough.
"""

import copy
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlxkernels.lm import patch_targets, trimming
from mlxkernels.rollback import caches
from mlxkernels.rollback.caches import history_of, leaves

_DIGESTS = {"fetch_nearest_cache": "986a1768", "insert_cache": "a166ba22"}
_DEFAULT_DRAFT_TOKENS = 2


class _Thread(threading.local):
    declining = False  # recurrent caches say that they cannot be trimmed, as they do in stock


_thread = _Thread()


def _declining(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _thread.declining = True
        try:
            return function(*args, **kwargs)
        finally:
            _thread.declining = False

    return wrapper


def _is_trimmable(self: Any) -> bool:
    return not _thread.declining and history_of(self) is not None


def _trim_prompt_cache(cache: Sequence[Any], num_tokens: int) -> int:
    # This body is put inside mlx-lm's function, to reach those who have imported it by name.
    from mlxkernels.lm import trimming

    try:
        return trimming.trim_all(cache, num_tokens)
    except trimming.OutOfReach:
        return 0


def resume(trie: Any, model: Any, tokens: list[int]) -> tuple[Any, list[int]] | None:
    """A copy of the best stored cache, and the tokens that it lacks. None if none is recurrent."""
    found, options = trie.search(model, tokens[:-1]), []
    for key in filter(None, (found.exact, found.shorter, found.longer)):
        cache = trie.get(model, key).prompt_cache
        if any(map(history_of, leaves(cache))):
            shared = found.common_prefix if key is found.longer else len(key)
            options.append((trimming.latest_prefix(cache, len(key), shared), len(key), cache))
    if not options:
        return None
    position, length, cache = max(options, key=lambda option: option[0])
    if not position:
        return None, tokens
    cache = copy.deepcopy(cache)
    trimming.cut(cache, length, position)
    return cache, tokens[position:]


def _speculating(stock: Callable[..., Iterator[Any]], cache_module: Any) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapper(prompt: Any, model: Any, draft_model: Any, *args: Any, **kwargs: Any) -> Any:
        target, draft = map(cache_module.make_prompt_cache, (model, draft_model))
        fresh, given = [*target, *draft], kwargs.get("prompt_cache")
        cache = fresh if given is None else given
        if len(cache) != len(fresh):
            return stock(prompt, model, draft_model, *args, **kwargs)
        window = kwargs.get("num_draft_tokens", _DEFAULT_DRAFT_TOKENS) + 1
        for like, layer in zip(leaves(fresh), leaves(cache), strict=False):
            if history_of(like) and (history := caches.adopt(layer)):
                history.options = history.options._replace(
                    window=max(history.options.window, window)
                )
        # mlx-lm splits the list by the count of layers, and some of Nemotron-H's have no cache.
        fillers = [cache_module.KVCache() for _ in model.layers[len(target) :]]
        kwargs["prompt_cache"] = [*cache[: len(target)], *fillers, *cache[len(target) :]]
        return stock(prompt, model, draft_model, *args, **kwargs)

    return wrapper


def find() -> patch_targets.Site:
    module, generate = patch_targets.module("models.cache"), patch_targets.module("generate")
    arrays, store = (
        patch_targets.class_in(module, name) for name in ("ArraysCache", "LRUPromptCache")
    )
    for name, digest in _DIGESTS.items():
        patch_targets.require_source(store, name, digest)
    patch_targets.require_source(module, "trim_prompt_cache", "8905061e")
    patch_targets.require_source(module, "ArraysCache", "cd25843f")
    speculate = patch_targets.function_in(generate, "speculative_generate_step")
    stock_fetch = _declining(store.fetch_nearest_cache)

    def fetch(self: Any, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        return resume(self._trie, model, tokens) or stock_fetch(self, model, tokens)

    changes = [
        *caches.changes(arrays),
        (arrays, "is_trimmable", _is_trimmable),
        (arrays, "trim", trimming.trim_layer),
        (module.trim_prompt_cache, "__code__", _trim_prompt_cache.__code__),
        (generate, "trim_prompt_cache", trimming.trim_all),
        (generate, "speculative_generate_step", _speculating(speculate, module)),
        (store, "fetch_nearest_cache", fetch),
        # Told that a cache can be trimmed, the store would drop all its stored prefixes.
        (store, "insert_cache", _declining(store.insert_cache)),
    ]
    return patch_targets.Site(
        "recurrent caches roll back, for speculative decoding and prefix reuse", changes
    )
