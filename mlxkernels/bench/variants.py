"""Every way in which this machine can run a call, past the automatic choice."""

import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlxkernels.core import hardware
from mlxkernels.core.arrays import Kind, missing, namespace
from mlxkernels.core.kernel import AnyKernel, AnySignature, Run
from mlxkernels.core.op import Results
from mlxkernels.runtime import registry


class Route(NamedTuple):
    """A back end, with arrays that it takes as they are."""

    backend: str
    kind: Kind


def on_metal() -> bool:
    return not missing("mlx") and hardware.mlx_platform() == "metal"


def routes(simulator: bool = False) -> list[Route]:
    """Those that this machine has."""
    wanted = {
        Route("metal", "mlx"): on_metal(),
        Route("metal-sim", "mlx"): simulator,
        Route("jax", "mlx"): not missing("mlx") and hardware.mlx_platform() == "cpu",
        Route("jax", "jax"): True,
        Route("mlx", "mlx"): True,
    }
    return [route for route, is_wanted in wanted.items() if is_wanted and not missing(route.kind)]


def kernels(route: Route, signature: AnySignature) -> Iterator[AnyKernel]:
    """The rows that fit a call. A Metal kernel is listed even if its first-use check would fail."""
    for kernel in registry.backend(route.backend).rows(signature.op, signature.direction):
        is_a_detour = route == Route("jax", "mlx") and kernel.reads_arrays  # by way of JAX arrays
        if not is_a_detour and kernel.supports(signature) is None:
            yield kernel


def waiting(kind: Kind, kernel: Run[Any]) -> Run[Any]:
    """The same bound kernel, which returns only when its results are ready."""
    wait = (
        namespace("mlx").eval if kind == "mlx" else importlib.import_module("jax").block_until_ready
    )

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        results = list(kernel(inputs, cotangents))
        wait(results)
        return results

    return run
