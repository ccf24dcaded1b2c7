"""Every op and every back end. This is the only module that loads a back end, and only at need."""

import functools
import importlib
from typing import NamedTuple

from mlxkernels.core.arrays import Kind, missing
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.kernel import Backend
from mlxkernels.core.op import AnyOp
from mlxkernels.ops.table import OPS

__all__ = ["BACKEND_NAMES", "OPS", "backend", "op"]


class _Entry(NamedTuple):
    module: str  # it defines BACKEND
    needs: Kind | None  # the library without which that module cannot be imported


_ENTRIES = {
    "metal": _Entry("mlxkernels.metal.backend", "mlx"),
    "jax": _Entry("mlxkernels.portable.backend", None),
    "mlx": _Entry("mlxkernels.mlx_ops.backend", "mlx"),
    "metal-sim": _Entry("mlxkernels.metal.sim.backend", "mlx"),
    "cuda-sim": _Entry("mlxkernels.portable.cuda.sim.backend", "mlx"),
}
BACKEND_NAMES = tuple(_ENTRIES)


def op(name: str) -> AnyOp:
    return next(declared for declared in OPS if declared.name == name)


@functools.cache
def backend(name: str) -> Backend:
    """The back end of this name. If it cannot be loaded, `UnsupportedError` gives the reason."""
    entry = _ENTRIES[name]
    if entry.needs and (reason := missing(entry.needs)):
        raise UnsupportedError(reason)
    return importlib.import_module(entry.module).BACKEND
