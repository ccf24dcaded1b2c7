"""Judging a library's code by what it does: it and ours take the same tiny inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mlxkernels.core import hardware
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.patch_targets import Change, Changed, applied
from mlxkernels.rollback.modes import on_trial

_TOLERANCE = 1e-4
_GPU_TOLERANCE = 5e-3  # there MLX may round the operands of a float32 product to 11 bits


@contextlib.contextmanager
def trying(title: str) -> Iterator[np.random.Generator]:
    """Surrounds a trial, and gives it random numbers. An error means that the code has changed."""
    token = on_trial.set(True)
    try:
        with mlx_probe().uncompiled(), applied(_with_own_keys()):
            yield np.random.default_rng(0)
    except Changed as change:
        raise Changed(f"{title} {change}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        raise Changed(f"{title} fails on a tiny input ({cause})") from error
    finally:
        on_trial.reset(token)


def _with_own_keys() -> list[Change]:
    """Keeps a new layer from drawing on MLX's random state, which the user may have seeded."""
    random = namespace("mlx").random

    def draw(stock: Callable[..., Array], *args: Any, **kwargs: Any) -> Array:
        return stock(*args, **{"key": random.key(0)} | kwargs if on_trial.get() else kwargs)

    names = "uniform", "normal"
    return [(random, name, functools.partial(draw, getattr(random, name))) for name in names]


def noise(random: np.random.Generator, *shape: int) -> Array:
    array: Array = namespace("mlx").array(random.standard_normal(shape, np.float32))
    return array


def require_same(stock: Sequence[Array], ours: Sequence[Array]) -> None:
    """Each row is judged by itself, so that a small one counts as much as a large one."""
    tolerance = _TOLERANCE if hardware.mlx_platform() == "cpu" else _GPU_TOLERANCE
    if [x.shape for x in stock] != [x.shape for x in ours]:
        raise Changed("gives other shapes than ours")
    for expected, got in zip(stock, ours, strict=True):
        a, b = (np.array(x, np.float64).reshape(len(x), -1) for x in (expected, got))
        if not (np.linalg.norm(a - b, axis=1) <= tolerance * np.linalg.norm(a, axis=1)).all():
            raise Changed("computes something else than ours")
