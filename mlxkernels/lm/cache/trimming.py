"""Taking tokens back from a whole prompt cache: from every layer, or from none."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, HostArray
from mlxkernels.core.checks import Checker
from mlxkernels.kv.layer_cache import AttentionCache
from mlxkernels.lm.cache.caches import history_of, leaves, replaced
from mlxkernels.lm.speculation import unfinished

_CHECK = Checker("rollback")
_NO_HISTORY = "Has a patched model filled it? Build a layer of your own on mk.nn.Recurrent."


class OutOfReach(ValueError):
    """A layer no longer has what it would need to go back that far."""


def rollback(cache: list[Any], counts: int | Sequence[int] | Array) -> None:
    """Take the last tokens back from an mlx-lm prompt cache, in place.

    Args:
        cache: The list that a patched model has been filling.
        counts: How many tokens to forget: one number, or one for each row of the batch.

    Raises:
        TypeError, ValueError: A count is malformed, or lies beyond the rollback window. The cache
            is then as it was.
    """
    unfinished.close(cache)
    amounts = np.array(_CHECK.counts("a count", counts))
    if not len(amounts):
        raise _CHECK.value_error("counts is empty; expected one for each row.")
    for layer in leaves(cache):
        _require_trimmable(layer, int(amounts.max()))
        if history_of(layer):
            _targets(layer, amounts)
        else:
            _check_keys(layer, amounts)
    if len(set(amounts)) > 1:
        plain = importlib.import_module("mlx_lm.models.cache").KVCache
        cache[:] = replaced(cache, plain, _with_own_offsets)
    for layer in leaves(cache):
        if history_of(layer):
            _rewind(layer, _targets(layer, amounts))
            continue
        if isinstance(layer, AttentionCache):  # each of its rows has a length of its own
            layer.trim_rows(amounts)
            continue
        layer.trim(int(amounts.min()))
        if len(set(amounts)) > 1:  # the rest goes as right padding does after a prefill
            layer.prepare(right_padding=(amounts - amounts.min()).tolist())
            layer.finalize()


def trim_rows(cache: Sequence[Any], counts: HostArray) -> None:
    """As `rollback`, for layers that are known to reach so far, each row by itself."""
    for layer in leaves(cache):
        if history := history_of(layer):
            _rewind(layer, history.positions() - counts)
        else:
            layer.trim_rows(counts)


def trims_exactly(layer: Any) -> bool:
    """Whether this layer holds every token, so that any trim leaves it as if they had not come."""
    stock = importlib.import_module("mlx_lm.models.cache")
    plain = stock.KVCache, stock.QuantizedKVCache
    return type(layer) in plain or isinstance(layer, AttentionCache)


def drops_keys(layer: Any) -> bool:
    """Such a layer `trims_exactly` only within its latest call, and a little before."""
    return isinstance(layer, AttentionCache) and layer._keys_before is not None


def reaches(layer: Any, count: int) -> bool:
    """Whether a recurrent layer can take back so many tokens."""
    try:
        _targets(layer, np.array([count]))
    except OutOfReach:
        return False
    return True


def trim_layer(cache: Any, n: int) -> int:
    """`ArraysCache.trim`. Like a cache of keys, it stops at the first token."""
    n = _within(cache, n)
    _rewind(cache, _targets(cache, np.array([n])))
    return n


def trim_all(cache: Sequence[Any], n: int) -> int:
    """As `trim_prompt_cache`, but where that would do nothing, this raises `OutOfReach`.

    No layer has changed then.
    """
    unfinished.close(cache)
    if not cache or n == 0:
        return 0
    for layer in leaves(cache):
        _require_trimmable(layer, n)
        if history_of(layer):
            _targets(layer, np.array([_within(layer, n)]))
        elif isinstance(layer, AttentionCache):
            layer.require_reach(n)
    return [layer.trim(n) for layer in cache][0]  # noqa: RUF015


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differing[0]) if len(differing) else length


def is_quantized(cache: Sequence[Any]) -> bool:
    """Whether it has layers that were quantized once they had grown long enough."""
    return any(getattr(layer, "bits", None) for layer in leaves(cache))


def shortest(layer: Any, size: int) -> int:
    """The fewest tokens to which the keys of a one-row layer can be cut."""
    if isinstance(layer, AttentionCache):
        return max(layer.shortest, default=0)
    # A cache of chunks says that it can be trimmed even when it has dropped its first tokens.
    return 0 if layer.is_trimmable() and not getattr(layer, "start_position", 0) else size


def latest_prefix(cache: Sequence[Any], length: int, wanted: int) -> int:
    """The longest prefix up to `wanted` that a one-row cache of `length` tokens can be cut to."""
    position = min(wanted, *(size_of(layer, length) for layer in leaves(cache)))
    while position:
        least = min(_nearest(layer, length, position) for layer in leaves(cache))
        if least == position:
            break
        position = least
    return position


def cut(cache: Sequence[Any], length: int, position: int) -> None:
    for layer in leaves(cache):
        if surplus := size_of(layer, length) - position:
            layer.trim(surplus)


def size_of(layer: Any, length: int) -> int:
    """The tokens in a one-row cache, which a caller may have filed under another `length`."""
    if history := history_of(layer):
        return int(history.positions().sum()) if history.from_empty else length
    if isinstance(layer, AttentionCache):
        return layer.size()
    return offset if isinstance(offset := getattr(layer, "offset", None), int) else length


def _nearest(layer: Any, length: int, position: int) -> int:
    size = size_of(layer, length)
    if (history := history_of(layer)) is None:
        return position if position >= shortest(layer, size) else 0
    origin = size - int(history.positions().sum())
    found = history.nearest(position - origin)
    return 0 if found is None else found + origin


def _require_trimmable(layer: Any, count: int) -> None:
    if isinstance(layer, AttentionCache):  # it knows its own reach
        return
    dropped = getattr(layer, "start_position", 0)  # the first tokens of a cache of chunks
    if layer.is_trimmable() and not (dropped and count > layer.offset - dropped):
        return
    is_recurrent = isinstance(layer, importlib.import_module("mlx_lm.models.cache").ArraysCache)
    cause = _NO_HISTORY if is_recurrent else "It has dropped older tokens."
    raise OutOfReach(f"[rollback] This {type(layer).__name__} cannot be trimmed. {cause}")


def _within(cache: Any, n: int) -> int:
    history, n = history_of(cache), _CHECK.count("a count", n)
    return min(n, int(history.positions().max(initial=0))) if history and history.from_empty else n


def _targets(cache: Any, amounts: HostArray) -> HostArray:
    if (history := history_of(cache)) is None:
        raise OutOfReach("[rollback] No patched model has filled this cache.")
    positions = history.positions() if not cache.empty() else np.zeros(len(amounts), int)
    _check_rows(len(positions), amounts)
    if not amounts.any():
        return positions
    if cache.lengths is not None:
        raise OutOfReach("[rollback] The cache is inside a padded prefill; finalize it first.")
    if cache.empty() or not history.reaches(positions - amounts):
        raise OutOfReach(
            f"[rollback] Cannot take back {amounts.tolist()} tokens: a recurrent layer reaches "
            f"{(history.positions() - history.positions(0)).tolist()}. "
            f"The rollback_window of mk.patch is {history.options.window}."
        )
    return positions - amounts


def _rewind(cache: Any, targets: HostArray) -> None:
    if not cache.empty() and (history := history_of(cache)):
        history.rewind(targets)
        cache.cache = list(history.states)


def _check_rows(rows: int, amounts: HostArray) -> None:
    if len(amounts) not in (1, rows):
        raise _CHECK.value_error(f"counts has {len(amounts)} entries; the cache has {rows} rows.")


def _check_keys(layer: Any, amounts: HostArray) -> None:
    is_paged, name = isinstance(layer, AttentionCache), type(layer).__name__
    sizes = np.array((layer.lengths or [0] * len(amounts)) if is_paged else layer.offset)
    if is_paged:
        _check_rows(len(sizes), amounts)
    elif len(set(amounts)) > 1:
        if name != "KVCache" and not hasattr(layer, "finalize"):
            raise _CHECK.value_error(f"the rows of a {name} cannot be trimmed apart.")
        _check_rows(sizes.size if sizes.ndim else 0 if layer.empty() else len(layer.keys), amounts)
    if (amounts > sizes).any():
        raise _CHECK.value_error(f"counts is {amounts.tolist()}; the cache holds {sizes.tolist()}.")
    if is_paged:
        layer.require_reach(amounts)


def _with_own_offsets(layer: Any) -> Any:
    """A `KVCache` has one offset for all rows, so a `BatchKVCache` takes its place."""
    batch = importlib.import_module("mlx_lm.models.cache").BatchKVCache([0] * len(layer.keys))
    offsets = batch.offset + layer.offset
    batch.state = layer.keys, layer.values, offsets, batch.left_padding, layer.offset
    return batch
