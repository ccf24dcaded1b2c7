"""Where mlx-lm trims caches. Its store of prompts ignores what a trim returns, so under the patch
it asks only for what a cache can reach.
"""

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.lm.cache import caches, trimming
from mlxkernels.lm.cache.caches import history_of
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.speculation import speculate, unfinished

_DIGESTS = {"fetch_nearest_cache": "785798af", "insert_cache": "599d264b"}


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


def _trim_prompt_cache(stock: Callable[..., int], cache: Sequence[Any], num_tokens: int) -> int:
    unfinished.close(cache)
    return trimming.trim_all(cache, num_tokens)


def resume(trie: Any, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
    """A copy of the best stored cache or None, and the tokens that it lacks: at least one."""
    found, options = trie.search(model, tokens[:-1]), []
    for key in filter(None, (found.exact, found.shorter, found.longer)):
        cache = trie.get(model, key).prompt_cache
        shared = found.common_prefix if key is found.longer else len(key)
        position = trimming.latest_prefix(cache, len(key), shared)
        # The server files an image as a run of one negative token, and cannot start inside it.
        if position and not tokens[position - 1] == tokens[position] < 0:
            options.append((position, len(key), cache))
    if not options:
        return None, tokens
    position, length, cache = max(options, key=lambda option: option[0])
    cache = copy.deepcopy(cache)
    trimming.cut(cache, length, position)
    speculate.remember(cache, [x for x in tokens[:position] if x >= 0])
    return cache, tokens[position:]


def find() -> patch_targets.Site:
    module = patch_targets.module("models.cache")
    arrays, store = (
        patch_targets.class_in(module, name) for name in ("ArraysCache", "LRUPromptCache")
    )
    for name, digest in _DIGESTS.items():
        digests.require_source(store, name, digest)
    digests.require_source(module, "trim_prompt_cache", "d04262a7")
    digests.require_source(module, "ArraysCache", "8d73b33a")

    def fetch(self: Any, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        return resume(self._trie, model, tokens)

    changes = [
        *caches.changes(arrays),
        (arrays, "is_trimmable", _is_trimmable),
        (arrays, "trim", trimming.trim_layer),
        *patch_targets.in_place(module, "trim_prompt_cache", _trim_prompt_cache),
        (store, "fetch_nearest_cache", fetch),
        # Told that a cache can be trimmed, the store would drop all its stored prefixes.
        (store, "insert_cache", _declining(store.insert_cache)),
    ]
    return patch_targets.Site(
        "recurrent caches roll back, for speculative decoding and prefix reuse", changes
    )
