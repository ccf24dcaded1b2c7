"""Makes a back end of rows whose kernels run in the simulator."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from mlxkernels.core import build_cache
from mlxkernels.core.arrays import Shaped, evaluate_for, present
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.kernel import AnyKernel, AnySignature, Backend, Run
from mlxkernels.core.op import Results

_MAX_ELEMENTS = 2**24  # in one input; a call of this size already takes minutes


def _too_large(inputs: Iterable[Shaped | None]) -> str | None:
    size = max(x.size for x in present(inputs))
    if size > _MAX_ELEMENTS:
        return f"the simulator takes {_MAX_ELEMENTS} elements, not {size}"
    return None


def _unavailable(signature: AnySignature) -> str | None:
    try:
        build_cache.compiler()
    except build_cache.BuildError as error:
        return f"the simulator needs a C++ compiler, and {str(error).rstrip('.')}"
    return _too_large(signature.specs)


def _simulated(row: AnyKernel) -> AnyKernel:
    """It needs no check at first use, and it reads its arrays at once."""

    def bind(signature: AnySignature) -> Run[Any]:
        kernel = row.bind(signature)

        def run(inputs: Any, cotangents: Results = ()) -> Results:
            if reason := _too_large(inputs):  # a cache can outgrow the call that made its plan
                raise UnsupportedError(reason)
            evaluate_for("the simulator", [*present(inputs), *cotangents])
            return kernel(inputs, cotangents)

        return run

    return dataclasses.replace(row, bind=bind, trial=None, reads_arrays=True)


def simulated_backend(name: str, rows: list[AnyKernel], tuned_as: str | None = None) -> Backend:
    table = list(map(_simulated, rows))
    return Backend(
        name=name, takes=["mlx"], table=table, unavailable=_unavailable, tuned_as=tuned_as
    )
