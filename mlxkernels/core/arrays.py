"""MLX, JAX and NumPy arrays: describing them, telling them apart, and passing between them."""

import functools
import importlib
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
import numpy.typing as npt

from mlxkernels.core.errors import UnsupportedError

Kind: TypeAlias = Literal["mlx", "jax", "numpy"]
HostArray: TypeAlias = npt.NDArray[Any]
# `mlx.core`, `jax.numpy` or `numpy`. None of them may be imported just to name its type.
Namespace: TypeAlias = Any

TITLES: dict[Kind, str] = {"mlx": "MLX", "jax": "JAX", "numpy": "NumPy"}
_MODULES: dict[Kind, str] = {"mlx": "mlx.core", "jax": "jax.numpy", "numpy": "numpy"}
_XLA_ALIGNMENT = 64


class Shaped(Protocol):
    """What an array and its `Spec` have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


class Array(Shaped, Protocol):
    """What the arrays of all three libraries can do. They share no base class.

    Each library types the results of these methods in its own way, so here they are left open.
    """

    @property
    def T(self) -> Any: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...
    def __neg__(self) -> Any: ...
    def __add__(self, other: Any, /) -> Any: ...
    def __radd__(self, other: Any, /) -> Any: ...
    def __sub__(self, other: Any, /) -> Any: ...
    def __rsub__(self, other: Any, /) -> Any: ...
    def __mul__(self, other: Any, /) -> Any: ...
    def __rmul__(self, other: Any, /) -> Any: ...
    def __truediv__(self, other: Any, /) -> Any: ...
    def __floordiv__(self, other: Any, /) -> Any: ...
    def __mod__(self, other: Any, /) -> Any: ...
    def __matmul__(self, other: Any, /) -> Any: ...
    def __and__(self, other: Any, /) -> Any: ...
    def __lshift__(self, other: Any, /) -> Any: ...
    def __rshift__(self, other: Any, /) -> Any: ...
    def __lt__(self, other: Any, /) -> Any: ...
    def __le__(self, other: Any, /) -> Any: ...
    def __gt__(self, other: Any, /) -> Any: ...
    def __ge__(self, other: Any, /) -> Any: ...
    def astype(self, dtype: Any, /) -> Any: ...
    def view(self, dtype: Any, /) -> Any: ...
    def reshape(self, *args: Any, **kwargs: Any) -> Any: ...
    def transpose(self, *args: Any, **kwargs: Any) -> Any: ...
    def swapaxes(self, first: int, second: int, /) -> Any: ...
    def sum(self, *args: Any, **kwargs: Any) -> Any: ...
    def mean(self, *args: Any, **kwargs: Any) -> Any: ...
    def min(self, *args: Any, **kwargs: Any) -> Any: ...
    def max(self, *args: Any, **kwargs: Any) -> Any: ...
    def tolist(self) -> Any: ...


# A public function gives back arrays of the library that it was given.
ArrayT = TypeVar("ArrayT", bound=Array)
# An op's `Inputs` hold arrays in a call, and their specs in a signature.
ShapedT = TypeVar("ShapedT", bound=Shaped, covariant=True)


class Spec(NamedTuple):
    """The shape and dtype of an array."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(dtype_in(np, self.dtype)).itemsize


def float32(*shape: int) -> Spec:
    return Spec(shape, "float32")


def spec_of(x: Shaped) -> Spec:
    return Spec(x.shape, _name_of(x.dtype))


def kind_of(x: object) -> Kind | None:
    """The library of `x`. One that is not loaded, or is still loading, cannot have made it."""
    if isinstance(x, np.ndarray):
        return "numpy"
    if isinstance(x, getattr(sys.modules.get("mlx.core"), "array", ())):
        return "mlx"
    if isinstance(x, getattr(sys.modules.get("jax"), "Array", ())):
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


def dtype_name(x: Shaped) -> str:
    return _name_of(x.dtype)


def dtype_in(xp: Namespace, name: str) -> Any:
    if xp is np and name == "bfloat16":
        return ml_dtypes.bfloat16
    return getattr(xp, "bool_" if name == "bool" else name)


def cast(xp: Namespace, x: ArrayT, name: str) -> ArrayT:
    return x if dtype_name(x) == name else x.astype(dtype_in(xp, name))


def with_entries(x: Any, index: object, values: Array) -> Array:
    """A copy of `x` with these values at this index."""
    kind = kind_of(x)
    assert kind is not None
    if kind == "jax":
        return x.at[index].set(values)
    copy = namespace(kind).array(x)
    copy[index] = values
    return copy


def to_numpy(x: Array) -> HostArray:
    """`x` as a NumPy array, which shares its memory if that is on the host."""
    if kind_of(x) == "mlx" and dtype_name(x) == "bfloat16":
        return np.asarray(x.view(namespace("mlx").uint16)).view(ml_dtypes.bfloat16)
    return np.asarray(x)


def convert(x: Array, kind: Kind, device: object = None) -> Any:
    """`x` as an array of `kind`, by way of the host. `device` places a JAX array."""
    if kind_of(x) == kind:
        return x
    host = to_numpy(x)
    if kind == "numpy":
        return host if host.flags.writeable else host.copy()
    if kind == "jax":
        return importlib.import_module("jax").device_put(host, device)
    # MLX takes neither negative strides nor those of a field in a record array.
    host = np.require(host, requirements=["C_CONTIGUOUS", "ALIGNED"])
    mx = namespace("mlx")
    if host.dtype == ml_dtypes.bfloat16:
        return mx.array(host.view(np.uint16)).view(mx.bfloat16)
    return mx.array(host)


def wait_for(kind: Kind, arrays: Sequence[Array]) -> None:
    """Returns once these MLX or JAX arrays have been computed."""
    if kind == "mlx":
        namespace("mlx").eval(arrays)
    else:
        importlib.import_module("jax").block_until_ready(arrays)


def evaluate_for(reader: str, arrays: Sequence[Array]) -> None:
    """Computes MLX arrays for a `reader` that works outside MLX's graph."""
    try:
        namespace("mlx").eval(arrays)
    except (ValueError, RuntimeError) as error:
        if not str(error).startswith("[eval]"):
            raise
        reason = f"{reader} cannot read arrays inside mx.compile or mx.vmap"
        raise UnsupportedError(reason) from error


def aligned_empty(spec: Spec) -> HostArray:
    """An uninitialised NumPy array that JAX can adopt without a copy."""
    dtype = np.dtype(spec.dtype)
    raw = np.empty(math.prod(spec.shape) * dtype.itemsize + _XLA_ALIGNMENT, np.uint8)
    return np.ndarray(spec.shape, dtype, raw, -raw.ctypes.data % _XLA_ALIGNMENT)


def present(arrays: Iterable[ShapedT | None]) -> list[ShapedT]:
    return [x for x in arrays if x is not None]
