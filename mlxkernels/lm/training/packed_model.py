"""Runs one of mlx-lm's models on packed rows, so that nothing crosses an example's edge.

The patched recurrent layers read the offsets by themselves. Here attention and RoPE learn of them.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.lm.cache.modes import packed_offsets, set_to
from mlxkernels.lm.dense.functions import with_sinks
from mlxkernels.lm.patching import patch_targets
from mlxkernels.lm.training import head_loss
from mlxkernels.lm.training.batches import Batch
from mlxkernels.ops.attention.declaration import OP as ATTENTION
from mlxkernels.ops.attention.inputs import Inputs, Options
from mlxkernels.ops.attention.key_ranges import Window
from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import Call

_CAUSAL, _WINDOW = "causal", "causal within "  # and then the keys that a query sees


# [rows, length]: the position of each token within its example.
_positions: ContextVar[Array | None] = ContextVar("positions", default=None)


def loss(model: Any, inputs: Array, targets: Array, offsets: Array) -> tuple[Array, Array]:
    """The mean loss of a `Batch`, and its number of targets. It needs `hooks`."""
    with reading(Batch(inputs, targets, offsets)):
        return head_loss.mean_loss(model, inputs, targets)


@contextlib.contextmanager
def reading(batch: Batch) -> Iterator[None]:
    mx, size = namespace("mlx"), batch.inputs.size
    is_start = mx.zeros(size + 1, mx.int32).at[batch.offsets].add(1)[:-1] > 0
    positions = mx.arange(size) - mx.cummax(mx.where(is_start, mx.arange(size), 0))
    positions = positions.reshape(batch.inputs.shape)
    with set_to(_positions, positions), set_to(packed_offsets, batch.offsets):
        yield


@contextlib.contextmanager
def hooks() -> Iterator[None]:
    """Outside `reading`, what these replace stays as it was."""
    fast, base = namespace("mlx").fast, patch_targets.module("models.base")
    changes = [
        patch_targets.around(fast, "rope", _rope),
        patch_targets.around(fast, "scaled_dot_product_attention", _attention),
        *patch_targets.in_place(base, "create_attention_mask", _mask),
    ]
    with patch_targets.applied(changes):
        yield


def _mask(
    stock: Callable[..., Any],
    h: Array,
    cache: Any = None,
    window_size: int | None = None,
    return_array: bool = False,
) -> Any:
    if _positions.get() is None:
        return stock(h, cache, window_size, return_array)
    if return_array:
        raise UnsupportedError("its attention needs a mask for every pair of tokens")
    return f"{_WINDOW}{window_size}" if window_size else _CAUSAL


def _rope(stock: Callable[..., Array], x: Array, *args: Any, **kwargs: Any) -> Array:
    if (positions := _positions.get()) is None:
        return stock(x, *args, **kwargs)
    (B, T), mx = positions.shape, namespace("mlx")
    if x.ndim != 4 or (len(x), x.shape[2]) != (B, T):
        raise UnsupportedError("it applies RoPE in a layout of its own")
    # Each token becomes a row, since a row can have an offset of its own.
    kwargs["offset"] = positions.reshape(B * T) + kwargs.get("offset", 0)
    turned = stock(mx.flatten(x.swapaxes(1, 2), 0, 1)[:, :, None], *args, **kwargs)
    return turned.reshape(B, T, x.shape[1], x.shape[3]).swapaxes(1, 2)


def _attention(stock: Callable[..., Array], q: Array, k: Array, v: Array, **options: Any) -> Array:
    if (positions := _positions.get()) is None:
        return stock(q, k, v, **options)
    return _packed_attention(positions, q, k, v, **options)


def _packed_attention(
    positions: Array,
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    mask: Any = None,
    sinks: Array | None = None,
) -> Array:
    mx, (B, T) = namespace("mlx"), positions.shape
    if not isinstance(mask, str) or any((len(x), x.shape[2]) != (B, T) for x in (q, k)):
        raise UnsupportedError("its attention has a mask or a layout of its own")
    left = None if mask == _CAUSAL else int(mask.removeprefix(_WINDOW)) - 1
    places = mx.broadcast_to(mx.arange(T), (B, T))
    earlier = positions if left is None else mx.minimum(positions, left)
    ranges = mx.stack([places - earlier, places + 1], axis=2).astype(mx.int32)
    inputs = Inputs(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), ranges=ranges)
    options = Options(scale, Window(left, 0), traced_ranges=True, ends_in_window=True)
    y, lse = dispatch.run(Call(ATTENTION, inputs, options))
    return with_sinks(y, lse, sinks).swapaxes(1, 2)
