"""Lets mlx-lm's `save_prompt_cache` and `load_prompt_cache` take a paged cache.

The file is mlx-lm's. A paged layer is saved under a class name of ours, as its settings in JSON and
then its rows' pages. The file's metadata gets a digest of all its arrays.
"""

import dataclasses
import hashlib
import importlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, kind_of, to_numpy
from mlxkernels.kv.layer_cache import AttentionCache
from mlxkernels.kv.rope import Rope
from mlxkernels.lm.cache.caches import leaves, replaced
from mlxkernels.lm.cache.paged import PagedLayer, has_pages
from mlxkernels.lm.patching import digests, patch_targets
from mlxkernels.lm.speculation import unfinished

FORMAT = 2  # It adds the cache of `mk.nn.Attention`. Any other layer is still saved in format 1
_DIGEST = "mlxkernels_digest"


class MlxkernelsPages:
    """A paged layer as it is saved. mlx-lm finds this class by its name."""

    def __init__(self, state: Sequence[Any]) -> None:
        self.state = state

    @classmethod
    def from_state(cls, state: Sequence[Any]) -> "MlxkernelsPages":
        return cls(state)


def saved(layer: Any) -> Any:
    """A layer as it is saved. Only a paged one changes."""
    if not isinstance(layer, AttentionCache):
        return layer
    if layer._remaining is not None:
        raise ValueError("[save_prompt_cache] The cache is inside a padded prefill; finalize it.")
    settings = {"version": 1, "options": layer._options, "lengths": layer.lengths}
    cache = None if layer.empty() else layer._cache
    if not isinstance(layer, PagedLayer):
        settings |= {"version": FORMAT, "keys_before": layer._keys_before}
        settings["dropped"] = cache._table.dropped if cache else []
    if cache is None:
        return MlxkernelsPages([json.dumps(settings, default=_as_json)])
    settings["head"] = cache._heads, cache._D
    text = json.dumps(settings, default=_as_json)
    return MlxkernelsPages([text, cache._table.centres, *cache._table.contents()])


def _as_json(value: Any) -> object:
    """The options may hold a `Rope`, and NumPy's numbers."""
    return dataclasses.asdict(value) if isinstance(value, Rope) else value.item()


def _restored(pages: MlxkernelsPages) -> AttentionCache:
    text, *arrays = pages.state
    settings = json.loads(text)
    options, lengths = settings["options"], settings["lengths"]
    if options.get("rope") is not None:
        options["rope"] = Rope(**options["rope"])
    kind = AttentionCache if "keys_before" in settings else PagedLayer
    layer = kind(options, len(lengths), settings.get("keys_before"))
    if arrays:
        layer._cache = layer._new_pages(len(lengths), *settings["head"])
        dropped = settings.get("dropped", [0] * len(lengths))
        layer._cache._table.fill(lengths, dropped, arrays[1:], centres=arrays[0])
    return layer


def digest(cache: Sequence[Any]) -> str:
    found, flatten = hashlib.sha256(), importlib.import_module("mlx.utils").tree_flatten
    for name, value in flatten([layer.state for layer in cache]):
        array: Array | None = value if kind_of(value) else None
        found.update(f"{name} {value if array is None else (array.shape, array.dtype)}".encode())
        if array is not None:
            found.update(to_numpy(array).tobytes())
    return found.hexdigest()


def metadata_of(cache: Sequence[Any]) -> dict[str, str]:
    """What a file needs in its metadata, once its paged layers are `saved`."""
    is_paged = any(isinstance(layer, MlxkernelsPages) for layer in leaves(cache))
    return {_DIGEST: digest(cache)} if is_paged else {}


def _save(
    stock: Callable[..., None], file_name: str, cache: list[Any], metadata: Any = None
) -> None:
    unfinished.close(cache)
    if has_pages(cache):
        cache = replaced(cache, None, saved)
        metadata = (metadata or {}) | metadata_of(cache)
    stock(file_name, cache, metadata)


def _load(stock: Callable[..., Any], file_name: str, return_metadata: bool = False) -> Any:
    try:
        cache, metadata = stock(file_name, True)
    except (KeyError, IndexError, TypeError, OverflowError, ValueError) as error:
        raise _damaged(file_name, f"reading it raised {error!r}") from error
    if pages := [layer for layer in leaves(cache) if isinstance(layer, MlxkernelsPages)]:
        for layer in pages:
            _require_known_format(file_name, layer)
        if not isinstance(metadata, dict) or metadata.pop(_DIGEST, None) != digest(cache):
            raise _damaged(file_name, "its contents do not match their digest")
        cache = replaced(cache, MlxkernelsPages, _restored)
    return (cache, metadata) if return_metadata else cache


def _require_known_format(file_name: str, pages: MlxkernelsPages) -> None:
    try:
        version = int(json.loads(pages.state[0])["version"])
    except (ValueError, TypeError, KeyError, IndexError):
        raise _damaged(file_name, "a paged layer's settings cannot be read") from None
    if version > FORMAT:
        raise ValueError(
            f"[load_prompt_cache] {file_name} has pages in format {version}, and this mlxkernels "
            f"reads up to {FORMAT}. Upgrade it."
        )


def _damaged(file_name: str, cause: str) -> ValueError:
    return ValueError(f"[load_prompt_cache] {file_name} is damaged: {cause}.")


def find() -> patch_targets.Site:
    module = patch_targets.module("models.cache")
    changes = [
        (module, MlxkernelsPages.__name__, MlxkernelsPages),
        *digests.replacing(module, "save_prompt_cache", _save, "3e14d289"),
        *digests.replacing(module, "load_prompt_cache", _load, "3d376eb5"),
    ]
    return patch_targets.Site("a paged cache can be saved and loaded", changes)
