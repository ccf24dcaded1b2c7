"""The gated delta rule."""

import numbers
from collections.abc import Sequence

from mlxkernels.core.arrays import Array, ArrayT
from mlxkernels.core.checks import Checker
from mlxkernels.ops.explain import explainable, run
from mlxkernels.ops.gated_delta.declaration import OP, Inputs, Options
from mlxkernels.runtime.call import Call, Request

_CHECK = Checker(OP.name)


def _variant_for(chunk_size: object) -> Request:
    if not isinstance(chunk_size, numbers.Integral) or str(chunk_size) not in OP.variant_names:
        raise _CHECK.value_error(f"chunk_size is {chunk_size!r}; expected None, 0, 1, 8 or 16.")
    return Request(OP.variant_names[str(chunk_size)], f"chunk_size={chunk_size}", is_required=True)


@explainable
def gated_delta_update(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    gamma: ArrayT,
    beta: ArrayT,
    initial_state: ArrayT | None = None,
    mask: ArrayT | None = None,
    *,
    log_decay: bool = False,
    scale: float = 1.0,
    qk_l2norm: bool = False,
    chunk_size: int | None = None,
    cu_seqlens: ArrayT | None = None,
    states_at: Sequence[int] | Array | None = None,
    backend: str | None = None,
) -> tuple[ArrayT, ...]:
    """Run the gated delta rule over a sequence. For each token and value head:

        S *= gamma
        S += outer(beta * (v - S @ k), k)
        y = scale * S @ q

    Takes MLX, JAX or NumPy arrays and returns the same kind. `B` is the batch, `T` the tokens,
    `Hk` and `Dk` the number and size of key heads, `Hv` and `Dv` those of value heads. Value
    head `h` reads key head `h // (Hv // Hk)`.

    Args:
        q: `[B, T, Hk, Dk]`, in float32, float16 or bfloat16.
        k: `[B, T, Hk, Dk]`.
        v: `[B, T, Hv, Dv]`.
        gamma: Decay in [0, 1]: `[B, T, Hv]`, or `[B, T, Hv, Dk]` for each key channel.
        beta: Update rate in [0, 2]: `[B, T, Hv]`.
        initial_state: `[B, Hv, Dv, Dk]`. Zeros by default.
        mask: `[B, T]` bool. A false token leaves the state alone and gives zero, whatever it holds.
        log_decay: `gamma` holds the logarithm of the decay.
        scale: Multiplies the output.
        qk_l2norm: First map q and k to `x / sqrt(sum(x**2) + 1e-6)`.
        chunk_size: The Metal kernel: 0 or 1 sequential, 8 simdgroup, 16 nax, None automatic.
            On CUDA it is a preference, and 8 and 16 both mean tensor cores.
        cu_seqlens: `[sequences + 1]` integers that rise from 0 to T, with `B = 1`: packed
            sequences, each with its own row of the state.
        states_at: Sorted token counts from 0 to T. The states after that many tokens become a
            third result, stacked on axis 1.
        backend: "metal", "jax", "mlx", "metal-sim", "cuda-sim", or None to choose by the arrays.

    Returns:
        `y`, `[B, T, Hv, Dv]` in the dtype of q, k and v (float32 if theirs differ), and the last
        state in float32. All arithmetic is float32. Both can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end or Metal kernel cannot run this call.
    """
    inputs = Inputs(q, k, v, gamma, beta, initial_state, mask, cu_seqlens)
    options = Options(
        _CHECK.flag("log_decay", log_decay),
        _CHECK.number("scale", scale),
        _CHECK.flag("qk_l2norm", qk_l2norm),
    )
    variant = None if chunk_size is None else _variant_for(chunk_size)
    return run(Call(OP, inputs, options, backend, variant, states_at))
