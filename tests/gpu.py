"""The real "metal" back end, with the simulator in the place of `mx.fast.metal_kernel`."""

import re

from mlxkernels.metal import sim

FAULTS = {
    "wrong": (
        lambda source: re.sub(r"(?<!\.)(?<!int )\bflags\b", "(flags & ~mk::kHasState)", source),
        "disagrees",
    ),
    "broken": (lambda source: source + "no_such_function();", "does not build"),
}


class Gpu:
    """Stands for an M5 whose compiler damages the kernels named in `faults`."""

    def __init__(self):
        self.faults, self.has_nax = {}, True

    def metal_kernel(self, name, source, **rest):
        fault = next((fault for end, fault in self.faults.items() if name.endswith(end)), None)
        return sim.metal_kernel(name, source=FAULTS[fault][0](source) if fault else source, **rest)
