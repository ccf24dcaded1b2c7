"""The call of a recurrent layer that this thread is in, and the ops that it runs."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from mlxkernels._arrays import Array

Op: TypeAlias = Callable[..., tuple[Array, ...]]


class _Current(threading.local):
    mask: Array | None = None


current = _Current()


def layer_call(call: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps a layer's `__call__`, whose argument order differs from model to model."""
    names = list(inspect.signature(call).parameters)[1:]

    @functools.wraps(call)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Array:
        current.mask = (dict(zip(names, args, strict=False)) | kwargs).get("mask")
        try:
            return call(self, *args, **kwargs)
        finally:
            current.mask = None

    return wrapper


def run(
    op: Op, tokens: dict[str, Array], state: Array | None, mask: Array | None, **fixed: Any
) -> tuple[Array, Array]:
    """`tokens` holds the arguments that are [B, T, ...]."""
    y, state = op(**tokens, **fixed, initial_state=state, mask=mask)
    return y, state
