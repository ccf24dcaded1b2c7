"""The real "metal" back end, with the simulator in the place of `mx.fast.metal_kernel`."""

import re

import mlx.core as mx

from mlxkernels.metal import sim

FAULTS = {
    "wrong": (
        lambda source: re.sub(r"(?<!\.)(?<!int )\bflags\b", "(flags & ~mk::kHasState)", source),
        "disagrees",
    ),
    "broken": (lambda source: source + "no_such_function();", "does not build"),
}


class Gpu:
    """Stands for an M5 whose compiler damages the kernels named in `faults`.

    With its features turned off, it stands for the GPU of a virtual machine.
    """

    def __init__(self):
        self.faults, self.has_nax = {}, True
        self.has_matrices = self.has_bfloat = True

    def metal_kernel(self, name, source, **rest):
        fault = next((fault for end, fault in self.faults.items() if name.endswith(end)), None)
        source = FAULTS[fault][0](source) if fault else source
        kernel = sim.metal_kernel(name, source=source, **rest)
        uses_matrices = "simdgroup_matrix<" in rest.get("header", "") + source

        def launch(**call):
            dtypes = [*(mx.array(x).dtype for x in call["inputs"]), *call["output_dtypes"]]
            uses_bfloat = mx.bfloat16 in dtypes
            if (uses_matrices and not self.has_matrices) or (uses_bfloat and not self.has_bfloat):
                raise RuntimeError(f"[metal::Device] Unable to load kernel {name}")
            return kernel(**call)

        return kernel if self.has_matrices and self.has_bfloat else launch
