"""Compares a library's code with ours on the same tiny inputs."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlxkernels.core import hardware, versions
from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.tracing import mlx_probe
from mlxkernels.lm.cache.modes import on_trial, set_to
from mlxkernels.lm.patching.patch_targets import Change, Changed, applied, around

_TOLERANCE = 1e-4
_GPU_TOLERANCE = 5e-3  # there MLX may round the operands of a float32 product to 11 bits
_LONG_TOLERANCE = 2e-3
_BFLOAT16_TOLERANCE = 0.1
_FEW_TOKENS, _SEVERAL_CHUNKS = 4, 530  # the libraries' chunks have up to 256 tokens

Function: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
Draw: TypeAlias = Callable[[int], Sequence[Array]]  # a function's arrays for so many tokens

_passed: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def trying(title: str) -> Iterator[np.random.Generator]:
    """Surrounds a trial, and gives it random numbers. An error means that the code has changed."""
    try:
        with set_to(on_trial, True), mlx_probe().uncompiled(), applied(_with_own_keys()):
            yield np.random.default_rng(0)
    except Changed as change:
        raise Changed(f"{title} {change}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        raise Changed(f"{title} fails on a tiny input ({cause})") from error


def _with_own_keys() -> list[Change]:
    """Keeps a new layer from drawing on MLX's random state, which the user may have seeded."""
    random = namespace("mlx").random

    def draw(stock: Callable[..., Array], *args: Any, **kwargs: Any) -> Array:
        return stock(*args, **{"key": random.key(0)} | kwargs if on_trial.get() else kwargs)

    return [around(random, name, draw) for name in ("uniform", "normal")]


def noise(random: np.random.Generator, *shape: int) -> Array:
    array: Array = namespace("mlx").array(random.standard_normal(shape, np.float32))
    return array


def require_same_in_depth(code: Any, stock: Function, ours: Function, draw: Draw) -> None:
    """Compares them on several chunks, in bfloat16, and in their gradients.

    That takes half a second, so it is done once for the library's function or class `code`, and
    not in a tested release. It runs on the CPU, where no library uses a kernel without a gradient.
    """
    if code in _passed or versions.is_tested(code.__module__.partition(".")[0]):
        return
    mx = namespace("mlx")
    with mx.stream(mx.cpu):
        arrays = draw(_SEVERAL_CHUNKS)
        require_same(stock(arrays), ours(arrays), _LONG_TOLERANCE, " in a long sequence")
        arrays = draw(_FEW_TOKENS)
        narrow = [x.astype(mx.bfloat16) for x in arrays]
        require_same(stock(narrow), ours(narrow), _BFLOAT16_TOLERANCE, " in bfloat16")
        require_same(
            _gradient(stock, arrays), _gradient(ours, arrays), _LONG_TOLERANCE, " in gradients"
        )

    _passed.add(code)


def _gradient(function: Function, arrays: Sequence[Array]) -> list[Array]:
    """Of a mix of its results, for each array as one row."""
    mx = namespace("mlx")

    def mixed(arrays: Sequence[Array]) -> Array:
        terms = [(x * mx.cos(mx.arange(x.size)).reshape(x.shape)).sum() for x in function(arrays)]
        total: Array = mx.stack(terms).sum()
        return total

    return [x[None] for x in mx.grad(mixed)(list(arrays))]


def require_same(
    stock: Sequence[Array], ours: Sequence[Array], tolerance: float = 0.0, where: str = ""
) -> None:
    """Each row is compared by itself, so that a small one counts as much as a large one."""
    tolerance = tolerance or (_TOLERANCE if hardware.mlx_platform() == "cpu" else _GPU_TOLERANCE)
    float32 = namespace("mlx").float32
    if [x.shape for x in stock] != [x.shape for x in ours]:
        raise Changed(f"gives other shapes than ours{where}")
    for expected, got in zip(stock, ours, strict=True):
        a, b = (
            np.array(x.astype(float32), np.float64).reshape(len(x), -1) for x in (expected, got)
        )
        if not (np.linalg.norm(a - b, axis=1) <= tolerance * np.linalg.norm(a, axis=1)).all():
            raise Changed(f"computes something else than ours{where}")
