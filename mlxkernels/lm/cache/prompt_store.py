"""Where mlx-lm trims caches. Its store of prompts ignores what a trim returns, so under the patch
it asks only for what a cache can reach.
"""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from mlxkernels.lm.cache import caches, trimming
from mlxkernels.lm.cache.caches import history_of
from mlxkernels.lm.cache.modes import set_to
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.patching import mlx_lm_private as private
from mlxkernels.lm.speculation import speculate

_is_inserting = ContextVar("is_inserting", default=False)


def _insert_cache(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Told that a cache can be trimmed, the store would drop all its stored prefixes."""
    with set_to(_is_inserting, True):
        return stock(*args, **kwargs)


def _is_trimmable(self: Any) -> bool:
    return not _is_inserting.get() and history_of(self) is not None


def _trim_prompt_cache(stock: Callable[..., int], cache: Sequence[Any], num_tokens: int) -> int:
    return trimming.trim_all(cache, num_tokens)


def _fetch(stock: object, store: Any, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
    """A copy of the best stored cache or None, and the tokens that it lacks: at least one."""
    trie = getattr(store, private.TRIE)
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
    arrays = patch_targets.class_in(module, "ArraysCache")
    store = patch_targets.class_in(module, "LRUPromptCache")
    digests.require_source(module, "ArraysCache", "8d73b33a")
    changes = [
        *caches.changes(arrays),
        (arrays, "is_trimmable", _is_trimmable),
        (arrays, "trim", trimming.trim_layer),
        *digests.replacing(module, "trim_prompt_cache", _trim_prompt_cache, "d04262a7"),
        *digests.replacing(store, "fetch_nearest_cache", _fetch, "785798af"),
        *digests.replacing(store, "insert_cache", _insert_cache, "599d264b"),
    ]
    return patch_targets.Site(
        "recurrent caches roll back, for speculative decoding and prefix reuse", changes
    )
