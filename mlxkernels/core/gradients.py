"""Reverse-mode differentiation, in one form for MLX and for JAX."""

import importlib
from collections.abc import Callable, Sequence

from mlxkernels.core.arrays import Array, Kind, namespace


def pull_back(
    kind: Kind,
    function: Callable[..., Sequence[Array]],
    primals: Sequence[Array],
    cotangents: Sequence[Array],
) -> list[Array]:
    """The gradient of each argument of `function`, from those of its results."""
    if kind == "mlx":
        return namespace("mlx").vjp(function, list(primals), list(cotangents))[1]
    _, backward = importlib.import_module("jax").vjp(lambda *x: list(function(*x)), *primals)
    return list(backward(list(cotangents)))
