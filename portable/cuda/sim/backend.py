"""The table of the "cuda-sim" back end: the CUDA rows, with the simulator for a GPU."""

from mlxkernels.metal.sim.rows import simulated_backend
from mlxkernels.portable.cuda.gpu import CudaGpu
from mlxkernels.portable.cuda.sim import launching
from mlxkernels.portable.cuda.table import table

_ARCHITECTURE = 90
_GPU = CudaGpu(lambda signature, launch: launching.open_launch(launch))

BACKEND = simulated_backend("cuda-sim", table(_GPU, lambda signature: _ARCHITECTURE))
