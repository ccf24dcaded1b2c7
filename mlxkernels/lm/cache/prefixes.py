"""`mk.lm.PrefixCache`."""

import copy
import importlib
import os
from collections.abc import Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.checks import Checker
from mlxkernels.lm.cache import caches, prefix_folder
from mlxkernels.lm.cache.caches import histories, history_of, leaves, remember
from mlxkernels.lm.cache.prefix_keys import PrefixKeys
from mlxkernels.lm.cache.trimming import drops_keys
from mlxkernels.lm.speculation import drafting
from mlxkernels.lm.speculation.decoder import Decoder, check_draft
from mlxkernels.lm.speculation.row import Row
from mlxkernels.lm.speculation.sampling import Sampling

_CHECK = Checker("PrefixCache")
_MAX_PROMPTS = 1024


class PrefixCache:
    """Remembers prompts, so that a new one starts from the longest prefix that it shares.

    Args:
        model: An mlx-lm model, used under `mk.patch()`.
        max_bytes: The most that is stored. The oldest prompts go first.
        snapshots: The most recurrent states kept for a prompt, evenly spread. Fewer are kept if
            they would take over half of `max_bytes`.
        draft: An MTP head, "mtp" or a second model. Each cache then ends in the layers from which
            that drafter resumes.
        directory: A folder that keeps the prompts too, for later processes. Its files hold them
            in a form that can be read back.
        directory_bytes: The most that this folder holds. The least recently used files go first.

    Raises:
        OSError: The folder cannot be made or written to.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_bytes: int = 2**30,
        snapshots: int = 32,
        draft: Any = None,
        directory: str | os.PathLike[str] | None = None,
        directory_bytes: int = prefix_folder.DEFAULT_BYTES,
    ) -> None:
        check_draft(_CHECK, draft, [None, *drafting.NAMES])
        self._decoder = Decoder(
            model, None if draft is None else drafting.drafter_for(model, draft)
        )
        self._stock = importlib.import_module("mlx_lm.models.cache")
        self._max_bytes = _CHECK.count("max_bytes", max_bytes)
        self._store = self._stock.LRUPromptCache(_MAX_PROMPTS, self._max_bytes)
        _CHECK.count("snapshots", snapshots)
        _CHECK.count("directory_bytes", directory_bytes)
        probe, _ = self._decoder.split(_CHECK, self._new_cache())
        model(namespace("mlx").array([[0]]), cache=probe)
        state_bytes = sum(x.nbytes for c in filter(history_of, leaves(probe)) for x in c.cache)
        self._snapshots = min(snapshots, self._max_bytes // max(2 * state_bytes, 1))
        self._keys, self._folder = PrefixKeys(), None
        if directory is not None:
            self._folder = prefix_folder.PrefixFolder(directory, directory_bytes)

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
        tokens = _CHECK.counts("a token", prompt)
        _CHECK.count("the prompt's length", len(tokens), least=1)
        _CHECK.count("step", step, least=1)
        fresh, key = self._new_cache(), self._keys.of(self._decoder) if self._folder else ""
        cache, rest = self._store.fetch_nearest_cache(key, tokens)
        if cache is None or not rest:
            cache, rest = fresh, tokens
        reused = len(tokens) - len(rest)
        if self._folder is not None:
            stored, position = self._folder.fetch(key, tokens[:-1], beyond=reused)
            if stored is not None:
                cache, reused = stored, position
        layers = self._decoder.split(_CHECK, cache)
        row = Row(self._decoder, layers, (), tokens[reused:], Sampling(None, []))
        _keep_the_past(cache, self._snapshots, every_key=True)
        count = len(tokens) - reused - 1
        for start in range(0, count, step):
            row.prefill(min(start + step, count))
        if count and self._folder is not None:
            self._folder.store(key, tokens[:-1], cache, quantized_from=0)
        if count:
            self._remember(key, tokens[:-1], copy.deepcopy(cache))
        _keep_the_past(cache, 0, every_key=False)
        remember(cache, tokens[:-1])
        return cache, reused

    def flush(self) -> None:
        """Wait until the `directory` has every prompt so far. A process does so before it ends."""
        prefix_folder.wait_for_writes()

    def _new_cache(self) -> list[Any]:
        cache = self._decoder.new_cache()
        if any(
            isinstance(c, self._stock.ArraysCache) and not c.is_trimmable() for c in leaves(cache)
        ):
            if caches.defaults.window:
                raise _CHECK.value_error(
                    "a recurrent layer of this model cannot roll back. patch.report(model) says "
                    "which are ours. Build a layer of your own on mk.nn.Recurrent."
                )
            raise _CHECK.value_error("the model is not patched, or its rollback_window is 0.")
        return cache

    def _remember(self, key: str, tokens: list[int], cache: list[Any]) -> None:
        """A prompt that cannot fit would push out all others, and then itself."""
        count = self._snapshots
        while sum(layer.nbytes for layer in cache) > self._max_bytes:
            if not count:
                return
            count //= 2
            for history in histories(cache):
                history.keep_snapshots(count)
        self._store.insert_cache(key, tokens, cache)


def _keep_the_past(cache: list[Any], snapshots: int, every_key: bool) -> None:
    for history in histories(cache):
        history.keep_snapshots(snapshots)
    for layer in filter(drops_keys, leaves(cache)):
        layer.keeps_every_key = every_key
