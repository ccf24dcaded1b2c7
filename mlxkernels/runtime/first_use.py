"""The tiny call that checks a kernel before its first use on a GPU."""

import dataclasses
import functools
import importlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mlxkernels.core import hardware
from mlxkernels.core.arrays import TITLES, Kind, convert, dtype_name, namespace, to_numpy, wait_for
from mlxkernels.core.errors import warn_once
from mlxkernels.core.kernel import AnyKernel, AnySignature, by_definition
from mlxkernels.core.op import Results, Role
from mlxkernels.ops.common import samples
from mlxkernels.runtime import registry

# The relative RMS error that passes: above a dtype's rounding, and far below what a wrong layout
# of lanes gives.
_TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
_TF32_TOLERANCE = 1e-2


def fault(kernel: AnyKernel, signature: AnySignature) -> str | None:
    """What is wrong with the code that this call would compile, if anything."""
    if kernel.trial is None:
        return None
    if signature.op.first(signature.specs, Role.TOKENS).size == 0:
        return None  # a call without tokens runs no kernel
    specs, options, tolerance = kernel.trial(signature)
    kind: Kind = "jax" if signature.kind != "mlx" and kernel.platform == "cuda" else "mlx"
    tiny = dataclasses.replace(
        signature, specs=specs, options=options, kind=kind, traced=False, run_part=by_definition
    )
    return verdict(kernel, tiny, max(tolerance, _TF32_TOLERANCE if kernel.uses_tf32 else 0.0))


@functools.cache
def verdict(kernel: AnyKernel, tiny: AnySignature, tolerance: float) -> str | None:
    """Runs a trial once in a process, and warns if it fails."""
    name = kernel.variant if kernel.direction == "forward" else f"{kernel.variant} backward"
    problem = (_problem if tiny.kind == "mlx" else _problem_in_jax)(kernel, tiny, tolerance)
    if problem is None:
        return None
    warn_once(f"[{tiny.op.name}] Stepping down: the {name} kernel {problem}.")
    return f"the {name} kernel {problem}"


def _problem_in_jax(kernel: AnyKernel, tiny: AnySignature, tolerance: float) -> str | None:
    """JAX traces all that a thread does inside a transformation, so the trial gets a new thread."""
    jax = importlib.import_module("jax")

    def on_the_gpu() -> str | None:
        with jax.default_device(hardware.jax_gpus()[0]), jax.transfer_guard("allow"):
            return _problem(kernel, tiny, tolerance)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_the_gpu).result()


def _problem(kernel: AnyKernel, tiny: AnySignature, tolerance: float) -> str | None:
    xp, op = namespace(tiny.kind), tiny.op
    sample = samples.filled(op, tiny.specs, tiny.options)
    inputs = sample.on(tiny.kind)
    is_backward = kernel.direction == "backward"
    cotangents = [convert(x, tiny.kind) for x in sample.cotangents()] if is_backward else []
    expected = (_in_mlx_ops if tiny.kind == "mlx" else _in_xla)(tiny, inputs, cotangents)
    try:
        results = kernel.bind(tiny)(inputs, cotangents)
        wait_for(tiny.kind, results)  # MLX compiles a kernel only now
    except (RuntimeError, ValueError) as error:
        return f"does not build on this GPU ({str(error).strip()[:500]})"
    results, expected = (op.examples.decode(xp, x, tiny.options) for x in (results, expected))
    for got, wanted in zip(results, expected, strict=True):
        error_seen = samples.relative_error(to_numpy(got), to_numpy(wanted).astype(np.float64))
        if not error_seen <= max(_TOLERANCE[dtype_name(got)], tolerance):
            return f"disagrees with plain {TITLES[tiny.kind]} on this GPU"
    return None


def _in_xla(tiny: AnySignature, inputs: Any, cotangents: Results) -> Results:
    """The results or the gradients, from the array form. It compiles sooner than the definition."""
    (array_form,) = registry.backend("jax").for_any_op(tiny.op, tiny.direction)
    return array_form.bind(tiny)(inputs, cotangents)


def _in_mlx_ops(tiny: AnySignature, inputs: Any, cotangents: Results) -> Results:
    """The results or the gradients, from the op's unrolled definition in float32."""
    mx, op = namespace("mlx"), tiny.op
    definition, primals = op.flattened(functools.partial(op.definition, mx), inputs, tiny.options)
    wide = [x.astype(mx.float32) for x in primals]
    if not cotangents:
        return definition(*wide)
    return mx.vjp(definition, wide, [x.astype(mx.float32) for x in cotangents])[1]
