"""Runs Metal kernels on a CPU, and catches what a GPU would let pass.

`metal_kernel` has the interface of `mx.fast.metal_kernel`. `docs/metal.md` says what is checked.
"""

from mlxkernels.metal.sim.execute import Counts, SimulatorError, recording
from mlxkernels.metal.sim.generated import generated_code
from mlxkernels.metal.sim.kernel import dry_run, metal_kernel
from mlxkernels.metal.sim.static import check

__all__ = [
    "Counts",
    "SimulatorError",
    "check",
    "dry_run",
    "generated_code",
    "metal_kernel",
    "recording",
]
