"""Adding a low-rank update to a weight."""

import importlib
from typing import Any

from mlxkernels import _arrays
from mlxkernels._arrays import Array
from mlxkernels._validate import FLOATS, Checker

_CHECK = Checker("merge_lora")


def merge_lora(weight: Array, a: Array, b: Array, scale: float) -> Array:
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
    lead = "E " * (weight.ndim > 2)
    for (name, x), layout in zip(arrays.items(), ("out in", "r in", "out r"), strict=True):
        spec: Any = _arrays.spec_of(x)
        _CHECK.shape(name, spec, sizes, lead + layout)
        _CHECK.dtype(name, spec, FLOATS)
    xp, options = _arrays.namespace(kind), {}
    if kind == "jax":
        options["precision"] = "highest"  # CUDA would otherwise round the factors to TF32
        if not _arrays.is_traced(kind, arrays.values()) and len(weight.devices()) == 1:
            a, b = importlib.import_module("jax").device_put((a, b), *weight.devices())
    total = xp.matmul(b.astype(xp.float32) * scale, a.astype(xp.float32), **options)
    total += _arrays.cast(xp, weight, "float32")
    return _arrays.cast(xp, total, _arrays.dtype_name(weight))
