"""Calls a C++ kernel on concrete NumPy or JAX arrays where they lie, and waits for it."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, aligned_empty, dtype_in
from mlxkernels.core.jax_arrays import placement
from mlxkernels.portable.cpu import library
from mlxkernels.portable.cpu.schema import DTYPES, TENSOR, Schema

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)
_CODES = {np.dtype(dtype_in(np, name)): code for name, code in DTYPES.items()}


def _open(schema: Schema, buffers: library.Buffers) -> library.Invoke:
    entry = _ENTRY(library.entry_point(schema))
    offsets = [schema.offsets[name] for name in (*buffers.inputs, *buffers.results)]
    specs = list(buffers.results.values())

    def invoke(arrays: Sequence[Array], packed: bytes, work: int) -> Sequence[Array]:
        results = list(map(aligned_empty, specs))
        views = [*map(np.asarray, arrays), *results]  # they keep the memory alive
        arguments = ctypes.create_string_buffer(packed, len(packed))
        for index, view in enumerate(views):
            if not view.flags.aligned:  # as a field of a record array may be
                view = views[index] = view.copy()
            if view.size:
                strides = (*view.strides, 0, 0, 0, 0)[:4]  # a scalar has none of its own
                address, code = view.ctypes.data, _CODES[view.dtype]
                TENSOR.pack_into(arguments, offsets[index], address, code, *strides)
        run = functools.partial(entry, arguments)
        if not (_interruptibly(run) if work > library.LONG_WORK else run(None)):
            raise MemoryError(
                f"The {schema.name} CPU kernel could not allocate its scratch memory."
            )
        if isinstance(arrays[0], np.ndarray):
            return results
        return sys.modules["jax"].device_put(results, placement(arrays), may_alias=True)

    return invoke


def _interruptibly(run: Callable[[Any], bool]) -> bool:
    """Runs the kernel on another thread, so that this one can hear Ctrl-C and stop it."""
    stop = ctypes.c_bool(False)
    with ThreadPoolExecutor(1, "mlxkernels-kernel") as worker:
        try:
            return worker.submit(run, ctypes.byref(stop)).result()
        finally:
            stop.value = True


BINDING = library.Binding(_open)
