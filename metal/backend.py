"""What the dispatcher sees of the "metal" back end."""

from collections.abc import Hashable

import mlx.core as mx
import numpy as np

from mlxkernels import _arrays, _platform
from mlxkernels._arrays import Array
from mlxkernels._call import Call, Choice
from mlxkernels._errors import UnsupportedError, warn_once
from mlxkernels.metal import selection

# Relative RMS error that passes the first-use check: above bfloat16's rounding, and far below
# what a wrong lane layout gives.
_TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "nax": 1e-2}


class Metal:
    def __init__(self) -> None:
        self._verdicts: dict[Hashable, str | None] = {}

    def choose(self, call: Call) -> Choice:
        if (platform := _platform.of_mlx()) != "metal":
            raise UnsupportedError(f"MLX is running on {platform}, not on an Apple GPU")
        return selection.choose(call, self._obstacle)

    def run(self, call: Call, variant: str) -> tuple[Array, ...]:
        return selection.kernels(call).run(mx.fast.metal_kernel, variant, call)

    def _obstacle(self, call: Call, variant: str) -> str | None:
        if variant == "nax" and not mx.metal.is_nax_available():
            return "nax needs an M5 or later and macOS 26.2"
        specialisation = call.implementation("metal").specialisation(call.inputs, call.options)
        key = selection.kernels(call), variant, specialisation
        if key not in self._verdicts:
            self._verdicts[key] = verdict = self._first_use_check(call, variant)
            if verdict:
                warn_once(f"[{call.op}] Stepping down: {verdict}.")
        return self._verdicts[key]

    def _first_use_check(self, call: Call, variant: str) -> str | None:
        """Runs a tiny call that compiles to the same kernel, and compares it with plain MLX."""
        inputs, options = call.implementation("metal").probe(call.inputs, call.options)
        probe = call._replace(inputs=inputs, options=options)
        stepwise = call.implementation("_math").stepwise
        expected, name = stepwise(mx, inputs, options), variant
        if call.cotangents:
            floats = [x for x in inputs if x is not None and mx.issubdtype(x.dtype, mx.floating)]

            def plain(*values: Array) -> Array:
                return stepwise(mx, inputs._make([*values, *inputs[len(values) :]]), options)

            probe, name = probe._replace(cotangents=expected), f"{variant} backward"
            expected = mx.vjp(plain, floats, list(expected))[1]
        try:
            results = self.run(probe, variant)
            mx.eval(results)  # MLX compiles a kernel only now
        except (RuntimeError, ValueError) as error:
            return f"the {name} kernel does not build on this GPU ({str(error).strip()[:500]})"
        for got, want in zip(results, expected, strict=True):
            limit = max(_TOLERANCE[_arrays.dtype_name(got)], _TOLERANCE.get(variant, 0.0))
            a, b = (_arrays.to_numpy(x).astype(np.float64) for x in (got, want))
            if not np.linalg.norm(a - b) <= limit * np.linalg.norm(b):
                return f"the {name} kernel disagrees with plain MLX on this GPU"
        return None


BACKEND = Metal()
