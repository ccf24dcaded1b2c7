"""Makes the blockwise loss differentiable, in MLX and in JAX.

A forward pass that may be differentiated also finds each token's gradient by its hidden state. The
backward pass then only scales that, unless the head is trained too.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from mlxkernels.core.arrays import Array, dtype_name, namespace, present
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.tracing import is_traced
from mlxkernels.ops.linear_cross_entropy import blocks as head_blocks
from mlxkernels.ops.linear_cross_entropy.blocks import Forward, Head, Settings


def loss(settings: Settings, x: Array, targets: Array, head: Head) -> Array:
    if settings.kind == "jax":
        return _in_jax(settings)(x, targets, head)
    if is_traced(settings.kind, [x, targets, *head]):
        return _in_mlx(settings)(x, targets, *present(head))[0]
    return head_blocks.forward(settings, x, targets, head, with_slope=False).loss


def _by_hidden(x: Array, found: Forward, dy: Array) -> Array:
    assert found.slope is not None
    return (dy[..., None] * found.slope).astype(x.dtype)


def _by_head(
    settings: Settings, x: Array, targets: Array, head: Head, found: Forward, dy: Array
) -> list[Array | None]:
    """A gradient for each of the head's fields that holds floats, and None for the others."""
    are_floats = [array is not None and "float" in dtype_name(array) for array in head]
    if not any(are_floats):
        return [None] * len(head)
    gradients = iter(head_blocks.head_gradients(settings, x, targets, head, found, dy))
    return [next(gradients) if is_float else None for is_float in are_floats]


def _refuse(*arguments: object) -> NoReturn:
    raise UnsupportedError(f"[{head_blocks.TITLE}] It has no forward mode or second derivative.")


@functools.cache
def _in_mlx(settings: Settings) -> Callable[..., Sequence[Array]]:
    mx = namespace("mlx")

    def forward(x: Array, targets: Array, *arrays: Array) -> Sequence[Array]:
        found = head_blocks.forward(settings, x, targets, Head(*arrays), with_slope=True)
        return tuple(present(found))

    def backward(primals: Any, cotangents: Any, results: Any) -> Sequence[Array]:
        x, targets, *arrays = primals
        found, dy = Forward(*final(*results)), cotangents[0]
        # MLX is lazy, so the gradient of a frozen head is never computed.
        of_head = _by_head(settings, x, targets, Head(*arrays), found, dy)
        gradients = [_by_hidden(x, found, dy), None, *of_head]
        pairs = zip(primals, gradients, strict=False)
        return tuple(mx.zeros_like(primal) if g is None else g for primal, g in pairs)

    def one_by_one(primals: Any, axes: Any) -> tuple[Sequence[Array], Sequence[int]]:
        """MLX cannot vectorise the steps that keep the blocks in order."""
        pairs = list(zip(primals, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        each = [
            wrapped(*(x if axis is None else mx.take(x, i, axis) for x, axis in pairs))
            for i in range(size)
        ]
        return tuple(mx.stack(list(parts)) for parts in zip(*each, strict=True)), (0,) * len(
            each[0]
        )

    final = mx.custom_function(lambda *arrays: arrays)  # nothing may be differentiated through it
    final.vjp(_refuse)
    final.jvp(_refuse)
    wrapped = mx.custom_function(forward)
    wrapped.vjp(backward)
    wrapped.jvp(_refuse)
    wrapped.vmap(one_by_one)
    return wrapped


@functools.cache
def _in_jax(settings: Settings) -> Callable[[Array, Array, Head], Array]:
    jax = importlib.import_module("jax")

    def plain(x: Array, targets: Array, head: Head) -> Array:
        return head_blocks.forward(settings, x, targets, head, with_slope=False).loss

    def forward(x: Array, targets: Array, head: Head) -> tuple[Array, Any]:
        found = head_blocks.forward(settings, x, targets, head, with_slope=True)
        return found.loss, (x, targets, head, found)

    def backward(kept: Any, dy: Array) -> tuple[Array, None, Head]:
        x, targets, head, found = kept
        # Under the `jit` below, JAX drops the gradient of a head that is not trained.
        of_head = Head._make(_by_head(settings, x, targets, head, found, dy))
        return _by_hidden(x, found, dy), None, of_head

    wrapped = jax.custom_vjp(plain)
    wrapped.defvjp(forward, backward)
    return jax.jit(wrapped)
