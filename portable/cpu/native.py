"""Builds the C++ kernels, and calls them on host memory or from XLA."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlxkernels import _arrays, _build, _settings
from mlxkernels._arrays import Array, Kind, Spec
from mlxkernels._errors import warn_once
from mlxkernels._math.inputs import Inputs, sequences
from mlxkernels.portable.cpu import mlx_buffers
from mlxkernels.portable.sharding import varying_like

_FOLDER = Path(__file__).parent
_TARGET = "mlxkernels"
_DTYPES = {
    "float32": 0,
    "float16": 1,
    "bfloat16": 2,
    "bool": 3,
    "int32": 3,
    "uint32": 3,
}  # mk::Dtype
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
def _adapter() -> ctypes.CDLL:
    """Built apart from the kernels, as only traced calls need it."""
    include = Path(jax.ffi.include_dir())
    flags = ["-std=c++17", "-O1", "-isystem", str(include)]
    adapter = _library("ffi", flags, list(include.glob("xla/ffi/api/*.h")))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(adapter.handler), platform="cpu")
    return adapter


@functools.cache
def is_ready(name: str, traced: bool) -> bool:
    """Builds this kernel, or warns that it cannot. A failure is not tried again."""
    try:
        function = kernel(name)
        if traced:
            _adapter().bind_kernel(name.encode(), function)
    except _build.BuildError as error:
        warn_once(f"Using XLA in place of the faster C++ kernels: {error}")
        return False
    return True


def call(
    module: str,
    kind: Kind,
    inputs: Inputs,
    cotangents: Sequence[Array],
    specs: Sequence[Spec],
    scalars: Sequence[int | float],
    traced: bool,
) -> tuple[Array, ...]:
    """Runs a recurrent op's forward kernel, or with cotangents its backward one.

    The kernel receives an `mk::Batch`, `scalars` as int64_t or double, and an `mk::Tensor` for each
    input but the mask and offsets, each cotangent and each result.
    """
    name = module + "_backward" * bool(cotangents)
    per_row = 1 if inputs.offsets is None else sequences(inputs)
    words = *inputs[0].shape[:2], per_row, _settings.threads(), *scalars
    operands = inputs.mask, inputs.offsets, *inputs[:-2], *cotangents
    # A decoding loop then updates its state in place. XLA copies one that is still needed.
    in_place = inputs.state is not None and not cotangents
    return invoke(
        name, kind, operands, specs, words, traced, {len(operands) - 1: 1} if in_place else {}
    )


def invoke(
    name: str,
    kind: Kind,
    operands: Sequence[Array | None],
    specs: Sequence[Spec],
    words: Sequence[int | float],
    traced: bool,
    aliases: dict[int, int] | None = None,
) -> tuple[Array, ...]:
    """Runs a kernel that takes two tensors, `words`, the other operands, and the results."""
    packed = struct.pack("".join("d" if isinstance(x, float) else "q" for x in words), *words)
    if not traced:
        return _call_directly(name, kind, operands, specs, packed)
    function = jax.ffi.ffi_call(
        _TARGET,
        [jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in specs],
        vmap_method="sequential",
        input_output_aliases=aliases,
    )
    buffers = [jnp.zeros(0) if x is None else x for x in operands]
    results = function(
        *varying_like(buffers, operands), kernel=name, scalars=np.frombuffer(packed, np.int64)
    )
    return varying_like(tuple(results), operands)


def _call_directly(
    name: str, kind: Kind, operands: Sequence[Array | None], specs: Sequence[Spec], scalars: bytes
) -> tuple[Array, ...]:
    """On concrete arrays where they lie: no copy, and no compile for a new shape."""
    allocate = mlx_buffers.empty if kind == "mlx" else _arrays.aligned_empty
    results = [allocate(spec) for spec in specs]
    views: list[Any] = []  # they keep the memory alive while the kernel runs
    tensors = [
        _ABSENT if x is None or not x.size else _tensor(x, kind, views)
        for x in (*operands, *results)
    ]
    if not kernel(name)(b"".join([*tensors[:2], scalars, *tensors[2:]])):
        raise MemoryError(f"The {name} CPU kernel could not allocate its scratch memory.")
    if kind == "jax":
        results = jax.device_put(results, _arrays.placement(operands), may_alias=True)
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
