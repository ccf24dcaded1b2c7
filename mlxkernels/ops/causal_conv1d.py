"""The short depthwise convolution that comes before a recurrence."""

from collections.abc import Sequence

from mlxkernels import _dispatch
from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.causal_conv1d import Inputs, Options
from mlxkernels._validate import ACTIVATIONS, Checker
from mlxkernels.ops import _arguments

_CHECK = Checker("causal_conv1d")
_MAX_TAPS = 64  # every back end unrolls them


def causal_conv1d(
    x: Array,
    weight: Array,
    initial_state: Array | None = None,
    mask: Array | None = None,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    cu_seqlens: Array | None = None,
    states_at: Sequence[int] | Array | None = None,
    backend: str | None = None,
) -> tuple[Array, ...]:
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
        backend: "metal", "jax", "mlx", "metal-sim", or None to choose by the arrays.

    Returns:
        `y`, like `x`, and the state: the last K - 1 unmasked inputs, in the dtype of `x`. All
        arithmetic is float32. Both can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end cannot run this call.
    """
    call = validate(
        x, weight, initial_state, mask, bias, activation, cu_seqlens, states_at, backend
    )
    return _dispatch.run(call)


def validate(
    x: Array,
    weight: Array,
    initial_state: Array | None,
    mask: Array | None,
    bias: Array | None,
    activation: object,
    cu_seqlens: Array | None,
    states_at: object,
    backend: object,
) -> Call:
    if activation is not None and not (isinstance(activation, str) and activation == "silu"):
        raise _CHECK.value_error(f"activation is {activation!r}; expected None or 'silu'.")
    inputs = Inputs(x, weight, bias, initial_state, mask, cu_seqlens)
    options = Options(silu=activation is not None)
    return _arguments.call(
        _CHECK, "causal_conv1d", _signature, inputs, 2, options, states_at, backend
    )


def _signature(specs: Inputs) -> dict[str, str]:
    check, sizes = _CHECK, dict[str, int]()
    check.shape("x", specs.x, sizes, "B T C")
    dtype = check.dtype("x", specs.x, ACTIVATIONS)
    casts = check.floats(specs, sizes, weight="C K", bias="C")
    check.not_empty("weight", specs.weight, 0, "one channel and one tap")
    if sizes["K"] > _MAX_TAPS:
        raise check.value_error(f"weight has {sizes['K']} taps; expected at most {_MAX_TAPS}.")
    sizes["K-1"] = sizes["K"] - 1
    if check.carried(specs, sizes, "K-1 C") not in (None, dtype):
        casts["state"] = dtype
    return casts
