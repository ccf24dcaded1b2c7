"""The caches on which a model runs while it is recorded. They hold placeholders, which have no
values. So code that branches on a position or on a state fails, and is not recorded.
"""

import copy
import itertools
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any, NoReturn

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.cache.caches import HISTORY
from mlxkernels.lm.cache.history import Feed, History, States
from mlxkernels.lm.cache.paged import PagedLayer
from mlxkernels.lm.cache.ragged import RaggedCache
from mlxkernels.lm.patching import digests
from mlxkernels.lm.patching.mlx_lm_private import UPDATE_IN_PLACE
from mlxkernels.lm.patching.patch_targets import Changed
from mlxkernels.lm.step import inputs
from mlxkernels.lm.step.errors import NotRecordable
from mlxkernels.lm.step.inputs import Inputs, Outcome
from mlxkernels.lm.step.keys import Keys, Mask, Span
from mlxkernels.lm.step.watching import LIBRARIES
from mlxkernels.ops.kv_quantize.formats import Format

# The digests of the methods whose work `inputs.py` and `_KeyCache` do, in both libraries.
_KNOWN_CODE = {
    "KVCache": {"update_and_fetch": "06b7094a 788b7468", "make_mask": "de57294f"},
    "QuantizedKVCache": {"update_and_fetch": "d5f404b4 8223ee9b", "make_mask": "de57294f"},
    "BatchKVCache": {"update_and_fetch": "dc94d1e6 4e6e108d", "make_mask": "c05cfe76"},
    "RotatingKVCache": {
        "update_and_fetch": "15c0befb",
        UPDATE_IN_PLACE: "b53ed5f2 c7a03bc9",
        "make_mask": "b4e0f8e4 4e18216d",
    },
}
_SETTINGS = ("bits", "group_size", "max_size", "keep")

AddOutput = Callable[[Array | None], int]


class StandIns:
    """A placeholder for each of a step's inputs, and a prompt cache that is made of them.

    With `shows_keys`, a layer gets its keys as arrays of the cache's whole capacity, with a mask.
    Otherwise it gets `Keys`, and the recording serves every capacity.
    """

    def __init__(self, link: Any, step: Inputs, shows_keys: bool) -> None:
        self.link, self.step, self.shows_keys = link, step, shows_keys
        self.code: dict[CodeType, dict[str, Any]] = {}  # of the real caches, with its globals
        self.placeholders: list[Array] = []
        self.key_arrays: dict[int, int] = {}  # for each input that holds keys, its `Position`
        self._numbers, self.given = self.take(), [self.take() for _ in step.given]
        self.tokens = self.given[0]
        self._positions: dict[int, tuple[Array, Array, Array]] = {}
        classes = {inputs.KEYS: _KeyCache, inputs.STATES: _StateCache, inputs.PAGES: _PagedCache}
        classes[inputs.RAGGED] = _RaggedCache
        self.layers: dict[inputs.Kind, list[Any]] = {
            kind: [classes[kind](layer, self) for layer in layers]
            for kind, layers in step.layers.items()
        }
        self._by_id = {id(x.real): x.cache for group in self.layers.values() for x in group}
        self.cache = self._like(step.cache)

    def take(self, *axes_that_grow: int) -> Array:
        """A placeholder for the next input. It gives a second handle, which may be edited."""
        real = self.step.arrays[len(self.placeholders)]
        shape = [self.link.ANY_SIZE if i in axes_that_grow else n for i, n in enumerate(real.shape)]
        self.placeholders.append(self.link.placeholder(shape, real.dtype))
        return copy.copy(self.placeholders[-1])

    def position(self, layer: Any) -> tuple[Array, Array, Span]:
        """A layer's offsets, the places of its new keys, and the keys that its tokens see."""
        (B, T), place = self.tokens.shape, self.step.position_of[id(layer)]
        if place not in self._positions:
            own = self._numbers[1 + place * (B + 4 * B * T) :]
            places, ranges = own[B : B + 4 * B * T].reshape(2, B, T, 2).split(2)
            self._positions[place] = own[:B], places.squeeze(0), ranges.squeeze(0)
        offsets, places, ranges = self._positions[place]
        is_padded = hasattr(layer, "left_padding") or isinstance(layer, RaggedCache)
        return offsets, places, Span(ranges, place, is_padded)

    def release(self) -> None:
        """Lets go of what the model has built, which would else wait for the garbage collector."""
        for stand_in in itertools.chain(*self.layers.values()):
            vars(stand_in).clear()
        self._by_id, self.cache = {}, []

    def _like(self, cache: Sequence[Any]) -> list[Any]:
        return [
            type(x)(*self._like(x.caches)) if inputs.is_group(x) else self._by_id.get(id(x))
            for x in cache
        ]


def _library_code(cache_class: type) -> dict[CodeType, dict[str, Any]]:
    """A stand-in does the work of a cache's methods and masks, so none may be the user's own."""
    beside = vars(sys.modules[cache_class.__module__])
    functions = [x for base in cache_class.__mro__ for x in vars(base).values()]
    functions += [x for name, x in beside.items() if name.endswith("_mask")]
    found = {x.__code__: x.__globals__ for x in functions if isinstance(x, FunctionType)}
    for code, names in found.items():
        if not names.get("__name__", "").startswith(LIBRARIES):
            raise NotRecordable(f"its cache runs {code.co_qualname}")
    return found


class _Facade:
    """What the model sees of a stand-in. It is of the real cache's class, as `isinstance` tells."""

    def __init__(self, stand_in: "_KeyCache") -> None:
        object.__setattr__(self, "_stand_in", stand_in)

    def __getattribute__(self, name: str) -> Any:
        stand_in = object.__getattribute__(self, "_stand_in")
        if name in ("offset", "make_mask", "update_and_fetch", "keys_and_values"):
            return getattr(stand_in, name)
        found = getattr(stand_in.real, name)
        if name != "__class__" and name not in _SETTINGS:
            raise NotRecordable(f"it reads a cache's {name}")
        return found

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise NotRecordable(f"it sets a cache's {name}")


class _KeyCache:
    """Stands for a plain, quantized, batched or rotating cache."""

    def __init__(self, real: Any, owner: StandIns) -> None:
        self.real, self.cache, self._owner = real, _Facade(self), owner
        self._arrays: list[Array] = []
        self._is_written = False
        self._take_arrays()
        if self._arrays:
            self._offsets, self._places, self._span = owner.position(real)
            self._offset = self._offsets if self._span.is_padded else self._offsets[:1].reshape(())

    def _require_known_code(self) -> None:
        real, owner = self.real, self._owner
        try:
            for name, known in _KNOWN_CODE[type(real).__name__].items():
                digests.require_source(type(real), name, *known.split())
        except Changed as change:
            raise NotRecordable(str(change)) from None
        owner.code |= _library_code(type(real))
        if own := vars(real).keys() & vars(type(real)).keys():
            raise NotRecordable(f"a cache has its own {own.pop()}")

    def _take_arrays(self) -> None:
        self._require_known_code()
        real, owner = self.real, self._owner
        bits = getattr(real, "bits", 0)
        if bits and (owner.shows_keys or bits not in (4, 8)):
            raise NotRecordable("it reads quantized keys in a way of its own")
        self._form = Format(bits)
        for _ in range(0 if real.keys is None else 6 if bits else 2):
            owner.key_arrays[len(owner.placeholders)] = owner.step.position_of[id(real)]
            self._arrays.append(owner.take() if owner.shows_keys else owner.take(2))

    @property
    def offset(self) -> Array:
        self._require_keys()
        return self._offset + self._owner.step.T if self._is_written else copy.copy(self._offset)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        self._require_keys()
        mx, span = namespace("mlx"), self._span
        if self._is_written or self._owner.step.T != N:
            raise NotRecordable("it makes a mask for other tokens than its own")
        if hasattr(self.real, "max_size"):
            if window_size is not None and window_size < self.real.max_size:
                raise NotRecordable("its window is shorter than its cache")
            window_size = None
        first, stop = mx.split(span.ranges, 2, axis=2)
        if window_size is not None:
            first = mx.maximum(first, stop - window_size)
            span = span._replace(ranges=mx.concatenate([first, stop], axis=2))
        if self._owner.shows_keys:
            keys = mx.arange(self._arrays[0].shape[2])
            mask = (first <= keys) & (keys < stop)
            return mask[:, None] if span.is_padded else mask[0]
        if span.is_padded or window_size is not None or (return_array and N > 1):
            return Mask(span)
        return "causal" if N > 1 else None

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Any, Any]:
        rows = [keys, values]
        if bits := self._form.bits:
            rows = [
                y for x in rows for y in namespace("mlx").quantize(x, self.real.group_size, bits)
            ]
        self._write(rows)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        if not self._is_written:
            raise NotRecordable("it reads a cache before it adds to it")
        if self._owner.shows_keys:
            keys, values = map(copy.copy, self._arrays)
            return keys, values
        return Keys(self._arrays, self._span, self._form), Keys(
            self._arrays, self._span, self._form
        )

    def outcome(self, add: AddOutput) -> Outcome:
        return Outcome(list(map(add, self._arrays)) if self._is_written else [])

    def _write(self, rows: Sequence[Array]) -> None:
        self._require_keys()
        (B, T), written = self._owner.tokens.shape, []
        for array, new in zip(self._arrays, rows, strict=True):
            if self._is_written or new.shape != (B, array.shape[1], T, array.shape[3]):
                raise NotRecordable("it adds other keys to a cache than one for each token")
            written.append(self._owner.link.write(array, new.astype(array.dtype), self._places))
        self._arrays, self._is_written = written, True

    def _require_keys(self) -> None:
        if not self._arrays:
            raise inputs.MustGrow("its cache is empty")


class _RaggedCache(_KeyCache):
    real: RaggedCache

    def _require_known_code(self) -> None:
        """Its code is our own."""

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        return super().make_mask(N, return_array, window_size or self.real.window)


class _PagedCache(_KeyCache):
    real: PagedLayer

    def _take_arrays(self) -> None:
        owner = self._owner
        if owner.shows_keys:
            raise NotRecordable("it reads its pages directly")
        ends = self.real.ends(owner.step.B, owner.step.T, owner.step.locks)
        assert ends is not None
        self._arrays = [owner.take(0) for _ in ends.pool]
        self._table, *self._centres = owner.take(1), *(owner.take() for _ in ends.constants[1:])

    @property
    def offset(self) -> Array:
        return self._offsets + self._owner.step.T if self._is_written else copy.copy(self._offsets)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        return self.real.make_mask(N, return_array, window_size)

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Any, Any]:
        stores = self.real.pages._stores_of(
            keys.swapaxes(1, 2), values.swapaxes(1, 2), *self._centres
        )
        self._write([x.swapaxes(1, 2) for x in stores])
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        pages = self.real.pages
        keys = _PagedKeys(self._arrays, self._span, pages._options.form, self._table)
        keys.mixed = pages._mixed
        return keys, keys


class _PagedKeys(Keys):
    mixed: Callable[[Array, Any], Array]

    def attend(self, queries: Array, scale: float, mask: Any) -> Array:
        q = self.mixed(queries.swapaxes(1, 2), namespace("mlx").float32)
        return self.mixed(self.attention(q, scale, mask)[0], queries.dtype).swapaxes(1, 2)


class _LoggedCall(History):
    """Keeps what a layer would log, for every replay to log again."""

    call: Feed | None = None

    def add(self, feed: Feed, states: States, at_stops: Sequence[Array]) -> None:
        if at_stops or self.call is not None:
            raise NotRecordable("its rollback window is too short for this step")
        self.call = feed


class _StateCache:
    """A copy of a recurrent cache, on which that cache's own methods run."""

    def __init__(self, real: Any, owner: StandIns) -> None:
        self.real, self.cache, array_type = real, copy.copy(real), type(owner.tokens)
        if not all(x is None or type(x) is array_type for x in real.cache):
            raise NotRecordable("a recurrent cache holds something else than arrays")
        own = vars(self.cache)
        own["cache"] = [None if x is None else owner.take() for x in real.cache]
        self._counters = [name for name, x in own.items() if type(x) is array_type]
        own |= {name: owner.take() for name in self._counters}
        if HISTORY in own:
            own[HISTORY] = _LoggedCall(own[HISTORY].options, own["cache"])
        self._before = dict(own)

    def outcome(self, add: AddOutput) -> Outcome:
        own, changing = vars(self.cache), {"cache", *self._counters}
        for name in (own.keys() | self._before.keys()) - changing:
            if own.get(name) is not self._before.get(name):
                raise NotRecordable(f"it sets a cache's {name}")
        if len(own["cache"]) != len(self.real.cache):
            raise NotRecordable("it changes a cache's slots")
        counters = [(name, add(own[name])) for name in self._counters]
        outcome = Outcome(list(map(add, own["cache"])), counters)
        if HISTORY not in own or own[HISTORY].call is None:
            return outcome
        feed = own[HISTORY].call
        fed = [list(map(add, tokens)) for tokens in feed.tokens]
        return outcome._replace(fed=fed, mask=add(feed.mask), replays=feed.replays)
