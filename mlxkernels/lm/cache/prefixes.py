"""`mk.lm.PrefixCache`."""

import copy
import importlib
from collections.abc import Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache.caches import histories, history_of, leaves

_CHECK = Checker("PrefixCache")
_MAX_PROMPTS = 1024


class PrefixCache:
    """Remembers prompts, so that a new one starts from the longest prefix that it shares.

    Args:
        model: An mlx-lm model, used under `mk.patch()`.
        max_bytes: The most that is stored. The oldest prompts go first.
        snapshots: The most recurrent states kept for a prompt, evenly spread. Fewer are kept if
            they would take over half of `max_bytes`.
    """

    def __init__(self, model: Any, *, max_bytes: int = 2**30, snapshots: int = 32) -> None:
        self._model, self._stock = model, importlib.import_module("mlx_lm.models.cache")
        self._max_bytes = _CHECK.count("max_bytes", max_bytes)
        self._store = self._stock.LRUPromptCache(_MAX_PROMPTS, self._max_bytes)
        _CHECK.count("snapshots", snapshots)
        probe = self._new_cache()
        model(namespace("mlx").array([[0]]), cache=probe)
        state_bytes = sum(x.nbytes for c in filter(history_of, leaves(probe)) for x in c.cache)
        self._snapshots = min(snapshots, self._max_bytes // max(2 * state_bytes, 1))

    @property
    def nbytes(self) -> int:
        """What is stored, counting an array that prompts share once for each."""
        return self._store.nbytes

    def prefill(self, prompt: Sequence[int] | Array, *, step: int = 2048) -> tuple[list[Any], int]:
        """Run all of `prompt` but its last token, `step` tokens at a time.

        Returns:
            A prompt cache of your own, from which `generate_step(prompt[-1:], ...)` goes on, and
            the number of tokens that were reused.
        """
        mx, tokens = namespace("mlx"), _CHECK.counts("a token", prompt)
        _CHECK.count("the prompt's length", len(tokens), least=1)
        _CHECK.count("step", step, least=1)
        fresh = self._new_cache()
        cache, rest = self._store.fetch_nearest_cache(None, tokens)
        if cache is None or not rest:
            cache, rest = fresh, tokens
        for history in histories(cache):
            history.keep_snapshots(self._snapshots)
        for start in range(0, len(rest) - 1, step):
            self._model(mx.array([rest[:-1][start : start + step]]), cache=cache)
            mx.eval([layer.state for layer in cache])
        if len(rest) > 1:
            self._remember(tokens[:-1], copy.deepcopy(cache))
        for history in histories(cache):
            history.keep_snapshots(0)
        return cache, len(tokens) - len(rest)

    def _new_cache(self) -> list[Any]:
        cache = self._stock.make_prompt_cache(self._model)
        if any(
            isinstance(c, self._stock.ArraysCache) and not c.is_trimmable() for c in leaves(cache)
        ):
            raise _CHECK.value_error("the model is not patched, or its rollback_window is 0.")
        return cache

    def _remember(self, tokens: list[int], cache: list[Any]) -> None:
        """A prompt that cannot fit would push out all others, and then itself."""
        count = self._snapshots
        while sum(layer.nbytes for layer in cache) > self._max_bytes:
            if not count:
                return
            count //= 2
            for history in histories(cache):
                history.keep_snapshots(count)
        self._store.insert_cache(None, tokens, cache)
