"""Takes from a prompt cache all that varies from step to step, and puts the results back.

This runs at every token, so each function serves all layers of one kind. A layer that must first
grow or reorder its arrays is left to its own code for that step.
"""

import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.lm.cache.caches import HISTORY, history_of
from mlxkernels.lm.cache.history import Feed, Replay
from mlxkernels.lm.cache.paged import PagedLayer
from mlxkernels.lm.cache.ragged import RaggedCache
from mlxkernels.lm.patching.mlx_lm_private import NEXT_SLOT
from mlxkernels.lm.patching.patch_targets import MLX_LM, MLX_VLM
from mlxkernels.lm.step.errors import NotRecordable

# A tape overwrites an array only if it has as many references as we know of: the cache's own, and
# ours. Otherwise someone else holds it, and its new value goes to another array.
_READ_ONLY, _CACHE_AND_WE, _ALWAYS_KEPT = 0, 2, -1
_SHAPE_AND_TYPE = operator.attrgetter("shape", "dtype")


class MustGrow(NotRecordable):
    """Only this one step is left to the cache's own code."""


class Position(NamedTuple):
    """Where a layer's new keys go. Each field has an entry for each row."""

    offsets: tuple[int, ...]  # of the first new token, for RoPE
    pages: tuple[int, ...]  # the first axis of the layer's arrays
    slots: tuple[int, ...]  # their third
    first_keys: tuple[int, ...]
    earlier_keys: tuple[int, ...]  # how many lie before the first new one, padding included


class Inputs:
    """The inputs of one step. Two steps with equal `key`s can share a recording.

    Pages that other threads may use are locked, and the caller releases what is added to `locks`.
    """

    def __init__(self, given: Sequence[Array], cache: list[Any], locks: list[Any]) -> None:
        self.given = given  # the tokens, and the call's other arrays
        self.cache, self.locks = cache, locks
        self.B, self.T = given[0].shape
        self.arrays: list[Any] = [None, *given]  # the first will hold the positions
        self.holders = [_READ_ONLY] * len(self.arrays)
        self.key: list[Hashable] = list(map(_SHAPE_AND_TYPE, given))
        self.positions: dict[Position, int] = {}  # each with its place among them
        self.position_of: dict[int, int] = {}  # by the id of a layer
        self.rooms: list[int] = []  # the capacity of each layer's keys
        self.layers: dict[Kind, list[Any]] = {}
        self._sort(cache)
        for kind, layers in self.layers.items():
            if len(set(map(id, layers))) < len(layers):
                raise NotRecordable("two layers share a cache")
            kind.gather(self, layers)
        self.arrays[0] = self._numbers()

    def _sort(self, cache: Sequence[Any]) -> None:
        self.key.append(tuple(map(type, cache)))
        for layer in cache:
            if (kind := _kinds.get(type(layer))) is not None:
                self.layers.setdefault(kind, []).append(layer)
            elif is_group(layer):
                self._sort(layer.caches)
            elif layer is not None:
                self.layers.setdefault(_kind_of(type(layer)), []).append(layer)

    def _numbers(self) -> Array:
        """For each position: the offsets, then each token's page and slot, and then its keys."""
        numbers, tokens = [0], range(self.T)
        for offsets, pages, slots, first_keys, earlier_keys in self.positions:
            numbers += offsets
            for page, slot in zip(pages, slots, strict=True):
                for t in tokens:
                    numbers += page, slot + t
            for first, earlier in zip(first_keys, earlier_keys, strict=True):
                for t in tokens:
                    numbers += first, max(earlier + t + 1, first)
        array: Array = namespace("mlx").array(numbers)
        return array


class Outcome(NamedTuple):
    """Where a layer's results lie among a tape's outputs. -1 stands for None."""

    arrays: Sequence[int]
    counters: Sequence[tuple[str, int]] = ()  # a recurrent cache's other arrays, by name
    fed: Sequence[Sequence[int]] = ()  # what its history logs: each op's tokens
    mask: int = -1
    replays: Sequence[Replay] = ()


class Kind(NamedTuple):
    gather: Callable[[Inputs, Sequence[Any]], None]
    # Takes the layers, their outcomes, the tape's outputs followed by None, and the step's tokens.
    commit: Callable[[Sequence[Any], Sequence[Outcome], list[Any], int], None]


def _gather_keys(step: Inputs, layers: Sequence[Any]) -> None:
    """For mlx-lm's plain, quantized, batched and rotating caches."""
    arrays, B, T, known = step.arrays, step.B, step.T, dict[Hashable, int]()
    for layer in layers:
        attributes, keys = vars(layer), layer.keys
        if keys is None:
            step.key.append(None)
            continue
        is_quantized = "bits" in attributes
        own = (*keys, *layer.values) if is_quantized else (keys, layer.values)
        room, offset = own[0].shape[2], layer.offset
        slot = earlier = int(attributes.get(NEXT_SLOT, offset))  # a trim may leave NumPy's
        settings: Hashable = (layer.bits, layer.group_size) if is_quantized else None
        padding = None
        if "left_padding" in attributes:
            offset, padding = tuple(offset.tolist()), tuple(layer.left_padding.tolist())
        else:
            offset = int(offset)
        if "max_size" in attributes:
            if T > 1 or room > layer.max_size:
                error = NotRecordable if T > 1 else MustGrow
                raise error("a sliding window takes several tokens")
            slot = layer.keep if slot == layer.max_size else slot
            earlier = min(offset, layer.max_size - 1)
            settings = layer.max_size, layer.keep, earlier + 1 == room
        if slot < 0 or max(slot, earlier) + T > room or len(own[0]) != B:
            raise MustGrow("its cache is full")
        if (place := known.get((offset, slot, earlier, padding))) is None:
            offsets, first_keys = offset if padding else (offset,) * B, padding or (0,) * B
            position = Position(offsets, tuple(range(B)), (slot,) * B, first_keys, (earlier,) * B)
            place = step.positions.setdefault(position, len(step.positions))
            known[offset, slot, earlier, padding] = place
        step.position_of[id(layer)] = place
        step.key += tuple(attributes), place, settings
        step.rooms.append(room)
        arrays += own
        # Whoever holds a quantized cache's tuples holds their arrays too.
        is_held = is_quantized and sys.getrefcount(keys) + sys.getrefcount(layer.values) > 5
        step.holders += [_ALWAYS_KEPT if is_held else _CACHE_AND_WE] * len(own)


def _commit_keys(
    layers: Sequence[Any], outcomes: Sequence[Outcome], outputs: list[Any], T: int
) -> None:
    for layer, outcome in zip(layers, outcomes, strict=True):
        if not outcome.arrays:
            continue
        attributes, own = vars(layer), list(map(outputs.__getitem__, outcome.arrays))
        if "bits" in attributes:
            own = [tuple(own[:3]), tuple(own[3:])]
        layer.keys, layer.values = own
        if "left_padding" in attributes:  # a sum of MLX's would have to be evaluated
            layer.offset = type(layer.offset)(list(map(T.__add__, layer.offset.tolist())))
        else:
            layer.offset += T
        if "max_size" in attributes and attributes[NEXT_SLOT] == layer.max_size:
            attributes[NEXT_SLOT] = layer.keep
        if NEXT_SLOT in attributes:
            attributes[NEXT_SLOT] += T


def _gather_ragged(step: Inputs, layers: Sequence[RaggedCache]) -> None:
    rows, no_padding = tuple(range(step.B)), (0,) * step.B
    for layer in layers:
        if layer.keys is None:
            step.key.append(None)
            continue
        if not layer.has_room(step.T):
            raise MustGrow("its cache is full")
        lengths, own = tuple(layer.lengths), layer.arrays
        position = Position(layer.offsets, rows, lengths, no_padding, lengths)
        place = step.positions.setdefault(position, len(step.positions))
        step.position_of[id(layer)] = place
        step.key += place, layer.window, getattr(layer, "bits", 0), getattr(layer, "group_size", 0)
        step.rooms.append(own[0].shape[2])
        step.arrays += own
        step.holders += [_CACHE_AND_WE] * len(own)


def _commit_ragged(
    layers: Sequence[RaggedCache], outcomes: Sequence[Outcome], outputs: list[Any], T: int
) -> None:
    for layer, outcome in zip(layers, outcomes, strict=True):
        if outcome.arrays:
            layer.arrays = list(map(outputs.__getitem__, outcome.arrays))
            layer.lengths = list(map(T.__add__, layer.lengths))


def _gather_states(step: Inputs, layers: Sequence[Any]) -> None:
    """For the caches of recurrent layers."""
    array_type = type(step.given[0])
    for layer in layers:
        holders, options = _CACHE_AND_WE, None
        if (history := history_of(layer)) is not None:
            holders, options = holders + 1, history.options
            if history.is_due():
                holders = _ALWAYS_KEPT
                history.make_room()
        step.key += options, tuple(map(type, layer.cache))
        for state in layer.cache:
            if state is not None:
                step.arrays.append(state)
                step.holders.append(holders)
        for name, value in vars(layer).items():
            if type(value) is array_type:
                step.arrays.append(value)
                step.holders.append(_READ_ONLY)
                step.key.append(name)
            elif value is None or type(value) is int:
                step.key += name, value
            elif name != "cache" and name != HISTORY:
                raise NotRecordable(f"a cache holds a {type(value).__name__} as {name}")


def _commit_states(
    layers: Sequence[Any], outcomes: Sequence[Outcome], outputs: list[Any], T: int
) -> None:
    output = outputs.__getitem__
    for layer, (states, counters, fed, mask, replays) in zip(layers, outcomes, strict=True):
        layer.cache[:] = map(output, states)
        for name, index in counters:
            vars(layer)[name] = outputs[index]
        if replays:
            tokens = []
            for indices in fed:
                tokens.append(list(map(output, indices)))
            vars(layer)[HISTORY].add(Feed(tokens, outputs[mask], T, replays), layer.cache, ())


def _gather_pages(step: Inputs, layers: Sequence[PagedLayer]) -> None:
    for layer in layers:
        if (ends := layer.ends(step.B, step.T, step.locks)) is None:
            raise MustGrow("its cache needs another page")
        lengths, pages, slots, pool, constants, settings = ends
        position = Position(lengths, pages, slots, (0,) * step.B, lengths)
        place = step.positions.setdefault(position, len(step.positions))
        step.position_of[id(layer)] = place
        step.key += place, settings
        step.arrays += (*pool, *constants)
        step.holders += [_CACHE_AND_WE] * len(pool) + [_READ_ONLY] * len(constants)


def _commit_pages(
    layers: Sequence[PagedLayer], outcomes: Sequence[Outcome], outputs: list[Any], T: int
) -> None:
    for layer, outcome in zip(layers, outcomes, strict=True):
        if outcome.arrays:
            layer.pages._take_written(list(map(outputs.__getitem__, outcome.arrays)), T)


KEYS = Kind(_gather_keys, _commit_keys)
RAGGED = Kind(_gather_ragged, _commit_ragged)
STATES = Kind(_gather_states, _commit_states)
PAGES = Kind(_gather_pages, _commit_pages)

_MODULES = f"{MLX_LM}.models.cache", f"{MLX_VLM}.models.cache"
_BY_NAME = dict.fromkeys(["KVCache", "QuantizedKVCache", "BatchKVCache", "RotatingKVCache"], KEYS)
_BY_NAME["ArraysCache"] = STATES
_kinds: dict[type, Kind] = {PagedLayer: PAGES, RaggedCache: RAGGED}


def is_group(layer: Any) -> bool:
    return type(layer).__name__ == "CacheList" and type(layer).__module__ in _MODULES


def _kind_of(cache_class: type) -> Kind:
    if cache_class.__module__ not in _MODULES or cache_class.__name__ not in _BY_NAME:
        raise NotRecordable(f"it has a cache of the class {cache_class.__name__}")
    return _kinds.setdefault(cache_class, _BY_NAME[cache_class.__name__])
