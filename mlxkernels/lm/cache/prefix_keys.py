"""The key of a stored prefix: a digest of all that decides what its cache holds."""

import dataclasses
import hashlib
import importlib
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array, HostArray, namespace, to_numpy
from mlxkernels.core.versions import installed
from mlxkernels.lm.cache.caches import leaves
from mlxkernels.lm.speculation.decoder import Decoder

_SAMPLES = 256  # of an array's values
_PLAIN = (bool, int, float, str, type(None))


class _Known(NamedTuple):
    array: "weakref.ref[Array]"
    sample: bytes
    digest: str


class PrefixKeys:
    """It reads an array in full only if that is new, or if a sample of its values has changed."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}

    def of(self, decoder: Decoder) -> str:
        models = [decoder.model, *([decoder.draft] if decoder.has_second_model else [])]
        entries = [entry for model in models for entry in _entries(model)]
        self._read([value for _, value in entries if isinstance(value, namespace("mlx").array)])
        cache = [
            (type(layer).__name__, getattr(layer, "_options", None))
            for layer in leaves(decoder.new_cache())
        ]
        parts: list[object] = [installed("mlx-lm"), cache]
        parts += decoder.quantizer if decoder.quantizer.bits else ()
        for name, value in entries:
            known = self._known.get(id(value))
            parts += name, value if known is None else (value.shape, value.dtype, known.digest)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _read(self, arrays: list[Array]) -> None:
        values = {id(x): to_numpy(x).reshape(-1) for x in arrays}

        def known(x: Array) -> _Known:
            own, old = values[id(x)], self._known.get(id(x))
            sample = own[:: max(own.size // _SAMPLES, 1)].tobytes()
            if old is not None and old.array() is x and old.sample == sample:
                return old
            return _Known(weakref.ref(x), sample, _digest(own))

        with ThreadPoolExecutor(environment.threads()) as pool:
            self._known = dict(zip(map(id, arrays), pool.map(known, arrays), strict=True))


def _digest(values: HostArray) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).view(np.uint8).data).hexdigest()


def _entries(model: Any) -> Iterator[tuple[str, Any]]:
    """Its arrays, and each module's class and settings, such as an adapter's scale."""
    mx, flatten = namespace("mlx"), importlib.import_module("mlx.utils").tree_flatten
    for name, value in sorted(flatten(model), key=lambda entry: entry[0]):
        if isinstance(value, (mx.array, *_PLAIN)):
            yield name, value
    for path, module in sorted(model.named_modules(), key=lambda entry: entry[0]):
        yield path, type(module).__qualname__
        for name, value in sorted(vars(module).items()):
            is_setting = isinstance(value, _PLAIN) or dataclasses.is_dataclass(value)
            if is_setting and not name.startswith("_mlxkernels"):
                yield name, value
