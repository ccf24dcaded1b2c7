"""Builds the C++ kernels, and calls them on host memory or from XLA."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from mlxkernels import _arrays, _build
from mlxkernels._arrays import Array, Kind, Spec
from mlxkernels._errors import warn_once
from mlxkernels.portable.cpu import mlx_buffers

_FOLDER = Path(__file__).parent
_DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2, "bool": 3, "int32": 3}  # mk::Dtype
_TENSOR = struct.Struct("Q5q")
_ABSENT = bytes(_TENSOR.size)
_KERNEL_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-pthread")


def _library(name: str, flags: Sequence[str], headers: Sequence[Path] = ()) -> ctypes.CDLL:
    source = (_FOLDER / f"{name}.cpp").read_text()
    flags, headers = [*flags, f"-I{_FOLDER}"], [*headers, *_FOLDER.glob("*.h")]
    return _build.load_library(name, [_build.compile_object(name, source, flags, headers)])


@functools.cache
def kernel(name: str) -> Any:
    """The entry point of `<name>.cpp`, compiled for this CPU."""
    function = getattr(_library(name, [*_KERNEL_FLAGS, *_build.host_flags()]), f"mk_{name}")
    function.argtypes, function.restype = [ctypes.c_char_p], ctypes.c_bool
    return function


@functools.cache
def ffi_target(name: str) -> str:
    """Registers that kernel with XLA. The adapter is built apart, as only traced calls need it."""
    include = Path(jax.ffi.include_dir())
    flags = ["-std=c++17", "-O1", "-isystem", str(include)]
    headers = list(include.glob("xla/ffi/api/*.h"))
    adapter = _library(f"{name.removesuffix('_backward')}_ffi", flags, headers)
    getattr(adapter, f"bind_{name}")(kernel(name))
    target = f"mlxkernels_{name}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(adapter.handler), platform="cpu")
    return target


@functools.cache
def is_ready(name: str, traced: bool) -> bool:
    """Builds this kernel, or warns that it cannot. A failure is not tried again."""
    try:
        (ffi_target if traced else kernel)(name)
    except _build.BuildError as error:
        warn_once(f"Using XLA in place of the faster C++ kernels: {error}")
        return False
    return True


def call(
    name: str, kind: Kind, inputs: Sequence[Array | None], specs: Sequence[Spec], scalars: bytes
) -> tuple[Array, ...]:
    """Runs a kernel on concrete arrays where they lie: no copy, and no compile for a new shape.

    The kernel receives `scalars`, and then an `mk::Tensor` for each input and each result.
    """
    allocate = mlx_buffers.empty if kind == "mlx" else _arrays.aligned_empty
    results = [allocate(spec) for spec in specs]
    views: list[Any] = []  # they keep the memory alive while the kernel runs
    tensors = [_ABSENT if x is None else _tensor(x, kind, views) for x in (*inputs, *results)]
    if not kernel(name)(scalars + b"".join(tensors)):
        raise MemoryError(f"The {name} CPU kernel could not allocate its scratch memory.")
    if kind == "jax":
        results = jax.device_put(results, _arrays.placement(inputs), may_alias=True)
    return tuple(results)


def _tensor(x: Array, kind: Kind, views: list[Any]) -> bytes:
    """The `mk::Tensor` of an array."""
    view: Any
    if kind == "mlx" and (view := memoryview(x)).c_contiguous and not view.readonly:
        address = ctypes.addressof(ctypes.c_char.from_buffer(view))  # a third of NumPy's cost
    else:
        view = _arrays.to_numpy(x)
        address = view.ctypes.data
    views.append(view)
    return _TENSOR.pack(address, _DTYPES[_arrays.dtype_name(x)], *(*view.strides, 0, 0, 0)[:4])
