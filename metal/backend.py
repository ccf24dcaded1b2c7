"""The table of the "metal" back end."""

import mlx.core as mx

from mlxkernels.core import hardware
from mlxkernels.core.kernel import AnySignature, Backend
from mlxkernels.metal.mlx_launch import MetalGpu
from mlxkernels.metal.table import table

# MLX's functions are looked up at each use, so that a stand-in can take their place.
_GPU = MetalGpu(
    lambda **kernel: mx.fast.metal_kernel(**kernel), lambda: mx.metal.is_nax_available()
)


def _unavailable(signature: AnySignature) -> str | None:
    platform = hardware.mlx_platform()
    return None if platform == "metal" else f"MLX is running on {platform}, not on an Apple GPU"


BACKEND = Backend(
    name="metal", takes=["mlx"], table=table(_GPU), unavailable=_unavailable, tuned_as="metal"
)
