"""Every way in which this machine can run a call, past the automatic choice."""

from collections.abc import Iterator
from typing import NamedTuple

from mlxkernels import device
from mlxkernels.core import hardware
from mlxkernels.core.arrays import Kind, missing
from mlxkernels.core.kernel import AnyKernel, AnySignature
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
        Route("cuda-sim", "mlx"): simulator,
        Route("jax", "mlx"): not on_metal(),
        Route("jax", "jax"): True,
        Route("mlx", "mlx"): True,
    }
    return [route for route, is_wanted in wanted.items() if is_wanted and not missing(route.kind)]


def has_gpu_kernels(route: Route) -> bool:
    if route.backend == "jax":
        return device.current(route.kind).platform == "cuda"
    return route.backend != "mlx"


def has_attention(route: Route) -> bool:
    """CUDA has no kernel for it, so MLX arrays stay on the "mlx" back end there."""
    return not (route in (("cuda-sim", "mlx"), ("jax", "mlx")) and has_gpu_kernels(route))


def kernels(route: Route, signature: AnySignature) -> Iterator[AnyKernel]:
    """The rows that fit a call. A GPU kernel is listed even if its first-use check would fail."""
    backend = registry.backend(route.backend)
    for kernel in backend.rows(signature.op, signature.direction, signature.platform):
        is_a_detour = route == Route("jax", "mlx") and kernel.reads_arrays  # by way of JAX arrays
        if not is_a_detour and kernel.supports(signature) is None:
            yield kernel
