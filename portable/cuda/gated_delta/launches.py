"""The launch plan of the scan on tensor cores. Metal's plans serve its other launches."""

from mlxkernels.core.arrays import Spec
from mlxkernels.metal.gated_delta import launches
from mlxkernels.metal.launch import Launch
from mlxkernels.ops.gated_delta.declaration import Inputs, Options

CHUNK = 16


def blocks(specs: Inputs[Spec]) -> int:
    """A block owns 16 value rows of one sequence."""
    _, _, _, Hv, _, Dv = specs.sizes
    return specs.sequences * Hv * (Dv // 16)


def scan(specs: Inputs[Spec], options: Options) -> Launch:
    """It has the buffers of Metal's scan over chunks of 16, and a warp for 32 key channels."""
    warps = -(-specs.k.shape[3] // 32)
    return launches.chunked("nax", specs, options)._replace(
        file="gated_delta/scan", simdgroups=(warps, blocks(specs)), group=warps
    )
