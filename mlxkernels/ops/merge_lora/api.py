"""Adding a low-rank update to a weight."""

import importlib

from mlxkernels.core.arrays import ArrayT, cast, dtype_name, namespace
from mlxkernels.core.checks import FLOATS, Checker
from mlxkernels.core.jax_arrays import devices_of
from mlxkernels.core.tracing import is_traced

_CHECK = Checker("merge_lora")


def merge_lora(weight: ArrayT, a: ArrayT, b: ArrayT, scale: float) -> ArrayT:
    """`weight + scale * b @ a`, computed in float32 on the device that holds `weight`.

    Takes MLX, JAX or NumPy arrays and returns the same kind.

    Args:
        weight: `[out, in]`, or `[E, out, in]` for stacked experts.
        a: `[r, in]`, or `[E, r, in]`.
        b: `[out, r]`, or `[E, out, r]`.
        scale: Multiplies the update.

    Returns:
        A new array, rounded once to the dtype of `weight`.

    Raises:
        TypeError, ValueError: An argument is malformed.
    """
    arrays, sizes = {"weight": weight, "a": a, "b": b}, dict[str, int]()
    kind, scale = _CHECK.kind(arrays, {}), _CHECK.number("scale", scale)
    lead = "E " if weight.ndim > 2 else ""
    for (name, x), layout in zip(arrays.items(), ("out in", "r in", "out r"), strict=True):
        _CHECK.shape(name, x, sizes, lead + layout)
        _CHECK.dtype(name, x, FLOATS)
    xp, options = namespace(kind), {}
    if kind == "jax":
        options["precision"] = "highest"  # CUDA would otherwise round the factors to TF32
        if not is_traced(kind, arrays.values()) and len(devices_of(weight)) == 1:
            a, b = importlib.import_module("jax").device_put((a, b), *devices_of(weight))
    total = xp.matmul(b.astype(xp.float32) * scale, a.astype(xp.float32), **options)
    total += cast(xp, weight, "float32")
    return cast(xp, total, dtype_name(weight))
