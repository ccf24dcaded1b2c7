"""MLX, JAX and NumPy arrays: telling them apart, and passing between them."""

import functools
import importlib
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

# The three libraries share no array type, and none of them may be imported just to name one.
Array: TypeAlias = Any
Namespace: TypeAlias = Any
Kind: TypeAlias = Literal["mlx", "jax", "numpy"]

TITLES: dict[Kind, str] = {"mlx": "MLX", "jax": "JAX", "numpy": "NumPy"}
_MODULES: dict[Kind, str] = {"mlx": "mlx.core", "jax": "jax.numpy", "numpy": "numpy"}
_XLA_ALIGNMENT = 64


class Spec(NamedTuple):
    """The shape and dtype of an array."""

    shape: tuple[int, ...]
    dtype: str


def kind_of(x: object) -> Kind | None:
    """The library that `x` belongs to. One that is not loaded cannot have made it."""
    if isinstance(x, np.ndarray):
        return "numpy"
    if (mx := sys.modules.get("mlx.core")) and isinstance(x, mx.array):
        return "mlx"
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        return "jax"
    return None


@functools.cache
def namespace(kind: Kind) -> Namespace:
    return importlib.import_module(_MODULES[kind])


@functools.cache
def missing(kind: Kind) -> str | None:
    """Why this library cannot be used, or None if it can."""
    try:
        namespace(kind)
    except (ImportError, OSError, RuntimeError) as error:
        return f"{TITLES[kind]} cannot be imported ({error})"
    return None


@functools.cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("mlx.core.")


def dtype_name(x: Array) -> str:
    return _name_of(x.dtype)


def spec_of(x: Array | None) -> Spec | None:
    return None if x is None else Spec(x.shape, _name_of(x.dtype))


def dtype_in(xp: Namespace, name: str) -> Any:
    if xp is np and name == "bfloat16":
        return ml_dtypes.bfloat16
    return getattr(xp, "bool_" if name == "bool" else name)


def cast(xp: Namespace, x: Array, name: str) -> Array:
    return x if dtype_name(x) == name else x.astype(dtype_in(xp, name))


def is_traced(kind: Kind, arrays: Iterable[Array | None]) -> bool:
    """Whether these arrays stand for values that cannot be read yet.

    MLX tells only by refusing to evaluate them, so readable MLX arrays end up evaluated.
    """
    if kind == "jax":
        return any(isinstance(x, sys.modules["jax"].core.Tracer) for x in arrays)
    if kind == "mlx":
        try:
            namespace("mlx").eval(*arrays)
        except ValueError as error:
            if "transformation" not in str(error):
                raise
            return True
    return False


def to_numpy(x: Array) -> Array:
    """`x` as a NumPy array, which shares its memory if that is on the host."""
    if kind_of(x) == "mlx" and dtype_name(x) == "bfloat16":
        return np.asarray(x.view(namespace("mlx").uint16)).view(ml_dtypes.bfloat16)
    return np.asarray(x)


def convert(x: Array, kind: Kind, device: Any = None) -> Array:
    """`x` as an array of `kind`, by way of the host. `device` places a JAX array."""
    if kind_of(x) == kind:
        return x
    host = to_numpy(x)
    if kind == "numpy":
        return host if host.flags.writeable else host.copy()
    if kind == "jax":
        return importlib.import_module("jax").device_put(host, device)
    mx = namespace("mlx")
    if host.dtype == ml_dtypes.bfloat16:
        return mx.array(host.view(np.uint16)).view(mx.bfloat16)
    return mx.array(host)


def placement(arrays: Iterable[Array | None]) -> Any:
    """The device to which one of these concrete JAX arrays is committed, or None."""
    for x in arrays:
        if x is not None and getattr(x, "committed", False):
            return min(x.devices(), key=lambda device: device.id)
    return None


def aligned_empty(spec: Spec) -> Array:
    """An uninitialised NumPy array that JAX can adopt without a copy."""
    dtype = np.dtype(dtype_in(np, spec.dtype))
    raw = np.empty(math.prod(spec.shape) * dtype.itemsize + _XLA_ALIGNMENT, np.uint8)
    return np.ndarray(spec.shape, dtype, raw, -raw.ctypes.data % _XLA_ALIGNMENT)


def present(arrays: Sequence[Array | None]) -> list[Array]:
    return [x for x in arrays if x is not None]


def refill(arrays: Sequence[Array | None], values: Iterable[Array]) -> list[Array | None]:
    """The inverse of `present`: `values` laid out with None wherever `arrays` has it."""
    rest = iter(values)
    return [None if x is None else next(rest) for x in arrays]
