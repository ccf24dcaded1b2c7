"""What the dispatcher sees of the "metal" back end."""

from collections.abc import Hashable

import mlx.core as mx

from mlxkernels import _platform
from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice
from mlxkernels._errors import UnsupportedError, warn_once
from mlxkernels._math import attention
from mlxkernels.metal import first_use, selection


class Metal:
    def __init__(self) -> None:
        self._verdicts: dict[Hashable, str | None] = {}

    def choose(self, call: Call) -> Choice:
        if (platform := _platform.of_mlx()) != "metal":
            raise UnsupportedError(f"MLX is running on {platform}, not on an Apple GPU")
        if (
            call.module == "attention"
            and call.backend is None
            and attention.fused(mx, call.inputs, call.options)
        ):
            raise UnsupportedError("MLX's own fused attention fits")
        return selection.choose(call, self._obstacle)

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        return selection.kernels(call).run(mx.fast.metal_kernel, variant, call)

    def _obstacle(self, call: Call, variant: str) -> str | None:
        if variant == "nax" and not mx.metal.is_nax_available():
            return "nax needs an M5 or later and macOS 26.2"
        key = selection.kernels(call), variant, first_use.specialisation(call)
        if key not in self._verdicts:
            self._verdicts[key] = verdict = first_use.fault(call, variant, self.run)
            if verdict:
                warn_once(f"[{call.op}] Stepping down: {verdict}.")
        return self._verdicts[key]


BACKEND = Metal()
