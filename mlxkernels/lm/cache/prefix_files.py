"""A stored prefix, as one prompt-cache file.

The cache's layers come first. For each snapshot, one more `ArraysCache` follows for each recurrent
layer. The metadata holds a `Description` in JSON, whose digest is part of the file's name.
"""

import copy
import hashlib
import importlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from safetensors import safe_open

from mlxkernels.core.arrays import namespace
from mlxkernels.kv.layer_cache import AttentionCache
from mlxkernels.lm.cache import paged_files, trimming
from mlxkernels.lm.cache.caches import histories, leaves, replaced

FORMAT = 1
_METADATA = "mlxkernels_prefix"
_NAME = re.compile(r"prefix-([0-9a-f]{32})-[0-9a-f]{32}\.safetensors")


class Description(NamedTuple):
    version: int
    key: str
    tokens: Any  # a list, or a NumPy array
    shortest: int  # the fewest tokens to which its keys can be cut
    layers: int
    snapshots: list[int] | None  # their positions. None if no layer is recurrent
    digests: list[str]  # one for each layer in the file

    def reach(self, tokens: Sequence[int]) -> int:
        """How many of these tokens it can be cut to."""
        shared = trimming.common_prefix(self.tokens, tokens)
        if shared < len(self.tokens) and self.snapshots is not None:
            shared = max((position for position in self.snapshots if position <= shared), default=0)
        return shared if shared >= self.shortest else 0


class Entry(NamedTuple):
    """What is to be written. Its arrays have been computed, so any thread can read them."""

    description: Description
    layers: list[Any]

    @property
    def nbytes(self) -> int:
        """At least as many as its file takes."""
        flatten = importlib.import_module("mlx.utils").tree_flatten
        values = [value for _, value in flatten([layer.state for layer in self.layers])]
        text = sum(len(value) for value in values if isinstance(value, str))
        header = 512 * (len(values) + 2) + len(json.dumps(self.description.tokens))
        return sum(getattr(value, "nbytes", 0) for value in values) + 4 * text + header

    def write(self, file: BinaryIO) -> str:
        """Gives the name that the file must get."""
        digests = list(map(_digest, self.layers))
        text = json.dumps(self.description._replace(digests=digests)._asdict())
        metadata = {_METADATA: text} | paged_files.metadata_of(self.layers)
        stock = importlib.import_module("mlx_lm.models.cache")
        stock.save_prompt_cache(file, self.layers, metadata)
        return _name(self.description.key, text)


def entry_for(key: str, tokens: Sequence[int], cache: list[Any], quantized_from: int) -> Entry:
    """The cache is not changed. It may hold a few tokens more or fewer than those given."""
    stock, cache = importlib.import_module("mlx_lm.models.cache"), copy.deepcopy(cache)
    length = trimming.latest_prefix(cache, len(tokens), len(tokens))
    trimming.cut(cache, len(tokens), length)
    shortest = min(quantized_from, length) if trimming.is_quantized(cache) else 1
    shortest = max([shortest, *(trimming.shortest(layer, length) for layer in leaves(cache))])
    earlier = [history.earlier_states(length) for history in histories(cache)]
    positions = sorted(p for p in earlier[0] if all(p in x for x in earlier)) if earlier else None
    layers = replaced(cache, None, _without_spare_keys)
    for states in (own[position] for position in positions or () for own in earlier):
        layers.append(stock.ArraysCache(len(states)))
        layers[-1].cache = list(states)
    namespace("mlx").eval([layer.state for layer in layers])
    tokens = list(tokens[:length])
    return Entry(Description(FORMAT, key, tokens, shortest, len(cache), positions, []), layers)


def describe(path: Path) -> Description | None:
    """None for a file in a newer format. It raises if the file is damaged."""
    with safe_open(path, "numpy") as file:
        text = file.metadata()[f"0.{_METADATA}"]
    fields = json.loads(text)
    if path.name != _name(fields["key"], text):
        raise ValueError("its description does not match its name")
    if fields["version"] > FORMAT:
        return None
    return Description(**fields | {"tokens": np.array(fields["tokens"])})


def read(path: Path, position: int) -> list[Any]:
    """The cache, cut to a position that it reaches. It raises if the file is damaged."""
    stock, description = importlib.import_module("mlx_lm.models.cache"), describe(path)
    assert description is not None
    layers, length = stock.load_prompt_cache(str(path)), len(description.tokens)

    def checked(first: int, count: int) -> list[Any]:
        part = layers[first : first + count]
        saved = replaced(part, None, paged_files.saved)
        if list(map(_digest, saved)) != description.digests[first : first + count]:
            raise ValueError("its contents do not match their digests")
        return part

    cache = checked(0, description.layers)
    recurrent = [layer for layer in leaves(cache) if isinstance(layer, stock.ArraysCache)]
    if position < length and description.snapshots is not None:
        first = len(cache) + description.snapshots.index(position) * len(recurrent)
        for layer, snapshot in zip(recurrent, checked(first, len(recurrent)), strict=True):
            layer.cache = snapshot.cache
    trimming.cut([layer for layer in leaves(cache) if layer not in recurrent], length, position)
    return cache


def is_entry(name: str, key: str = "") -> bool:
    """Whether this is the name of a file with that key, or with any."""
    found = _NAME.fullmatch(name)
    return found is not None and found[1].startswith(_short_digest(key) if key else "")


def _name(key: str, description: str) -> str:
    return f"prefix-{_short_digest(key)}-{_short_digest(description)}.safetensors"


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _digest(layer: Any) -> str:
    return f"{type(layer).__name__} {paged_files.digest([layer])}"


def _without_spare_keys(layer: Any) -> Any:
    if isinstance(layer, AttentionCache):
        return paged_files.saved(layer)
    if trimming.trims_exactly(layer) and not layer.empty():
        layer.keys, layer.values = layer.keys_and_values()
    return layer
