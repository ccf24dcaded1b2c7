"""MLX arrays for a kernel to fill. MLX adopts no host memory, and has no uninitialised arrays."""

import io
import math
from typing import Any

import numpy as np

from mlxkernels import _arrays
from mlxkernels._arrays import Array, Spec

_MAX_COPIED_ELEMENTS = 2**20


class _BlankFile(io.BytesIO):
    """An .npy file whose body leaves the reader's buffer as it was."""

    def __init__(self, shape: tuple[int, ...], descr: str) -> None:
        super().__init__()
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(self, header)
        self._body = self.tell()
        self.seek(0)

    def readinto(self, buffer: Any, /) -> int:
        return len(buffer) if self.tell() >= self._body else super().readinto(buffer)


def empty(spec: Spec) -> Array:
    """`mx.zeros` would fault in every page on one thread, for half the cost of a whole prefill."""
    mx = _arrays.namespace("mlx")
    dtype = _arrays.dtype_in(mx, spec.dtype)
    if math.prod(spec.shape) <= _MAX_COPIED_ELEMENTS:
        # A small copy is quicker than waking one of MLX's threads.
        return mx.array(
            np.empty(spec.shape, np.uint32 if spec.dtype == "uint32" else np.float32), dtype
        )
    return mx.load(_BlankFile(spec.shape, f"<f{dtype.size}"), format="npy").view(dtype)
