"""Mamba-2's state space duality layer."""

import math
import numbers
from collections.abc import Sequence

from mlxkernels.core.arrays import Array, ArrayT
from mlxkernels.core.checks import Checker
from mlxkernels.ops.common.mamba import Inputs, Options
from mlxkernels.ops.explain import explainable, run
from mlxkernels.ops.ssd.declaration import OP
from mlxkernels.runtime.call import Call

_CHECK = Checker(OP.name)


def checked_limits(pair: object) -> tuple[float, float]:
    """The least and the greatest time step."""
    match pair:
        case (float() | numbers.Real() as least, float() | numbers.Real() as greatest):
            low, high = float(least), float(greatest)
            if not (low <= high and low < math.inf and high > -math.inf):
                raise _CHECK.value_error(f"dt_limit is {pair}; expected a range, least first.")
            return low, high
    raise _CHECK.type_error(f"dt_limit is {pair!r}; expected two Python numbers.")


@explainable
def ssd(
    x: ArrayT,
    dt: ArrayT,
    A: ArrayT,
    B: ArrayT,
    C: ArrayT,
    initial_state: ArrayT | None = None,
    mask: ArrayT | None = None,
    *,
    D: ArrayT | None = None,
    z: ArrayT | None = None,
    dt_bias: ArrayT | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    cu_seqlens: ArrayT | None = None,
    states_at: Sequence[int] | Array | None = None,
    backend: str | None = None,
) -> tuple[ArrayT, ...]:
    """Run Mamba-2's scan over a sequence. For each token and head:

        S = exp(dt * A) * S + dt * outer(x, B)
        y = (S @ C + D * x) * silu(z)

    Takes MLX, JAX or NumPy arrays and returns the same kind. In shapes, `B` is the batch, `T` the
    tokens, `H` and `P` the number and size of heads, `G` the groups and `N` the state size. Head
    `h` reads group `h // (H // G)`.

    Args:
        x: `[B, T, H, P]`, in float32, float16 or bfloat16.
        dt: The time step, `[B, T, H]`. It takes the bias, softplus, and then the limits.
        A: `[H]`, negative for a state that decays.
        B: `[B, T, G, N]`.
        C: `[B, T, G, N]`.
        initial_state: `[B, H, P, N]`. Zeros by default.
        mask: `[B, T]` bool. A false token leaves the state alone and gives zero, whatever it holds.
        D: The skip connection, `[H]` or `[H, P]`.
        z: The gate, `[B, T, H, P]`.
        dt_bias: `[H]`, added to `dt`.
        dt_softplus: Apply softplus to `dt`.
        dt_limit: The least and the greatest time step.
        cu_seqlens: `[sequences + 1]` integers that rise from 0 to T, with `B = 1`: packed
            sequences, each with its own row of the state.
        states_at: Sorted token counts from 0 to T. The states after that many tokens become a
            third result, stacked on axis 1.
        backend: "metal", "jax", "mlx", "metal-sim", "cuda-sim", or None to choose by the arrays.

    Returns:
        `y`, like `x`, and the last state in float32. All arithmetic is float32. Both can be
        differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end cannot run this call.
    """
    inputs = Inputs(x, dt, A, B, C, D, z, dt_bias, initial_state, mask, cu_seqlens)
    options = Options(_CHECK.flag("dt_softplus", dt_softplus), *checked_limits(dt_limit))
    return run(Call(OP, inputs, options, backend, None, states_at))
