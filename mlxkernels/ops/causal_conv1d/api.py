"""The short depthwise convolution that comes before a recurrence."""

from collections.abc import Sequence

from mlxkernels.core.arrays import Array, ArrayT
from mlxkernels.core.checks import Checker
from mlxkernels.ops.causal_conv1d.declaration import OP, Inputs, Options
from mlxkernels.ops.explain import explainable, run
from mlxkernels.runtime.call import Call

_CHECK = Checker(OP.name)


@explainable
def causal_conv1d(
    x: ArrayT,
    weight: ArrayT,
    initial_state: ArrayT | None = None,
    mask: ArrayT | None = None,
    *,
    bias: ArrayT | None = None,
    activation: str | None = None,
    cu_seqlens: ArrayT | None = None,
    states_at: Sequence[int] | Array | None = None,
    backend: str | None = None,
) -> tuple[ArrayT, ...]:
    """Convolve each channel with its own K taps, over the current token and the K - 1 before it.

    Takes MLX, JAX or NumPy arrays and returns the same kind. `B` is the batch, `T` the tokens and
    `C` the channels.

    Args:
        x: `[B, T, C]`, in float32, float16 or bfloat16.
        weight: `[C, K]`, with K up to 64. The last tap is on the current token.
        initial_state: `[B, K - 1, C]`, the inputs before the first, oldest first. Zeros by default.
        mask: `[B, T]` bool. A false token gives zero, and its neighbours close up over it.
        bias: `[C]`.
        activation: None or "silu".
        cu_seqlens: `[sequences + 1]` integers that rise from 0 to T, with `B = 1`: packed
            sequences, each with its own row of the state.
        states_at: Sorted token counts from 0 to T. The states after that many tokens become a
            third result, stacked on axis 1.
        backend: "metal", "jax", "mlx", "metal-sim", "cuda-sim", or None to choose by the arrays.

    Returns:
        `y`, like `x`, and the state: the last K - 1 unmasked inputs, in the dtype of `x`. All
        arithmetic is float32. Both can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end cannot run this call.
    """
    if activation is not None and not (isinstance(activation, str) and activation == "silu"):
        raise _CHECK.value_error(f"activation is {activation!r}; expected None or 'silu'.")
    inputs = Inputs(x, weight, bias, initial_state, mask, cu_seqlens)
    return run(Call(OP, inputs, Options(silu=activation is not None), backend, None, states_at))
