"""Mamba's selective scan."""

from collections.abc import Sequence

from mlxkernels.core.arrays import Array, ArrayT, dtype_name, kind_of, namespace
from mlxkernels.core.checks import COMPLEX, Checker
from mlxkernels.ops.common.mamba import Inputs, Options
from mlxkernels.ops.explain import explainable, run
from mlxkernels.ops.selective_scan.declaration import OP, from_parts
from mlxkernels.runtime.call import Call

_CHECK = Checker(OP.name)


@explainable
def selective_scan(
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
    cu_seqlens: ArrayT | None = None,
    states_at: Sequence[int] | Array | None = None,
    backend: str | None = None,
) -> tuple[ArrayT, ...]:
    """Run Mamba's selective scan over a sequence. For each token and channel:

        h = exp(dt * A) * h + dt * B * x
        y = (sum(C * h) + D * x) * silu(z)

    Takes MLX, JAX or NumPy arrays and returns the same kind. In shapes, `B` is the batch, `T` the
    tokens, `D` the channels and `N` the size of a channel's state.

    Args:
        x: `[B, T, D]`, in float32, float16 or bfloat16.
        dt: The time step, `[B, T, D]`.
        A: `[D, N]`. If it is complex, so is the state, `B` and `C` may be, and the sum becomes
            twice its real part.
        B: Constant `[D, N]`, variable `[B, T, N]`, or grouped `[B, T, G, N]`, where channel `d`
            reads group `d // (D // G)`.
        C: Any of the same three.
        initial_state: `[B, D, N]`. Zeros by default.
        mask: `[B, T]` bool. A false token leaves the state alone and gives zero, whatever it holds.
        D: The skip connection, `[D]`.
        z: The gate, `[B, T, D]`.
        dt_bias: `[D]`, added to `dt`.
        dt_softplus: Apply softplus to `dt`, after the bias.
        cu_seqlens: `[sequences + 1]` integers that rise from 0 to T, with `B = 1`: packed
            sequences, each with its own row of the state.
        states_at: Sorted token counts from 0 to T. The states after that many tokens become a
            third result, stacked on axis 1.
        backend: "metal", "jax", "mlx", "metal-sim", "cuda-sim", or None to choose by the arrays.

    Returns:
        `y`, like `x`, and the last state in float32 or complex64. All arithmetic is float32. Both
        can be differentiated in reverse mode.

    Raises:
        TypeError, ValueError: An argument is malformed.
        UnsupportedError: The named back end cannot run this call.
    """
    inputs = Inputs(x, dt, A, B, C, D, z, dt_bias, initial_state, mask, cu_seqlens)
    options = Options(_CHECK.flag("dt_softplus", dt_softplus))
    y, *states = run(Call(OP, inputs, options, backend, None, states_at))
    if dtype_name(A) in COMPLEX:
        states = [from_parts(namespace(kind_of(y)), state) for state in states]
    return y, *states
