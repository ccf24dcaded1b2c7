"""Runs Metal kernels on a CPU, and catches what a GPU would let pass.

`metal_kernel` has the interface of `mx.fast.metal_kernel`. `docs/metal.md` says what is checked.
"""

from mlxkernels.metal.sim.execute import Counts, SimulatorError
from mlxkernels.metal.sim.kernel import Run, metal_kernel, recording
from mlxkernels.metal.sim.static import check

__all__ = ["Counts", "Run", "SimulatorError", "check", "metal_kernel", "recording"]
