"""The table of the "metal-sim" back end: Metal's rows, with the simulator for a GPU."""

from mlxkernels.metal.mlx_launch import MetalGpu
from mlxkernels.metal.sim.kernel import metal_kernel
from mlxkernels.metal.sim.rows import simulated_backend
from mlxkernels.metal.table import table

_GPU = MetalGpu(metal_kernel, has_nax=lambda: True)

BACKEND = simulated_backend("metal-sim", table(_GPU), tuned_as="metal")
