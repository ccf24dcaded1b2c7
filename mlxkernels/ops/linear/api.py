"""The product with a dense or quantized weight."""

import math

from mlxkernels.core.arrays import Array, ArrayT
from mlxkernels.core.checks import Checker
from mlxkernels.ops.explain import explainable, run
from mlxkernels.ops.linear.declaration import OP, Inputs, Options
from mlxkernels.ops.linear.weights import Layout, checked_layout
from mlxkernels.runtime.call import Call

_CHECK = Checker(OP.name)


def layout_of(
    check: Checker, scales: object, biases: object, group_size: object, bits: object, mode: object
) -> Layout | None:
    """The layout that these arguments describe, or None for a dense weight."""
    if scales is not None:
        return checked_layout(check, mode, bits, group_size)
    if not (biases is None and group_size is None and bits is None and mode == "affine"):
        raise check.value_error("biases, group_size, bits and mode need scales, which is None.")
    return None


@explainable
def linear(
    x: ArrayT,
    weight: ArrayT,
    scales: ArrayT | None = None,
    biases: ArrayT | None = None,
    *,
    bias: ArrayT | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    backend: str | None = None,
) -> ArrayT:
    """x @ weight.T + bias, for a weight of floats or one that `mx.quantize` made.

    Takes MLX, JAX or NumPy arrays and returns the same kind. On a CPU it reads the weight where it
    lies. For MLX arrays on a GPU it is MLX's own product.

    Args:
        x: `[..., K]`, in float32, float16 or bfloat16.
        weight: `[N, K]` floats, or with `scales` `[N, K * bits / 32]` uint32.
        scales: `[N, K / group_size]`, from `mx.quantize`.
        biases: The same, in the affine mode.
        bias: `[N]`.
        group_size: As for `mx.quantize`, and with its default: 64 in the affine mode.
        bits: Likewise: 4 in the affine mode.
        mode: "affine", "mxfp4", "mxfp8" or "nvfp4".
        backend: "jax", "mlx", or None to choose by the arrays. Any other back end means "mlx".

    Returns:
        `[..., N]`, in the dtype that the float arguments share, or else in float32. It can be
        differentiated by every one of them.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end cannot run this call.
    """
    layout = layout_of(_CHECK, scales, biases, group_size, bits, mode)
    rows: Array = x
    if getattr(x, "ndim", None) != 3:
        _CHECK.kind({"x": x}, {})
        if x.ndim == 0:
            raise _CHECK.value_error("x has shape (); expected [..., K].")
        rows = x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])
    (y,) = run(Call(OP, Inputs(rows, weight, scales, biases, bias), Options(layout), backend))
    return y if x.ndim == 3 else y.reshape(*x.shape[:-1], y.shape[2])
