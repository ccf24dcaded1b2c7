"""The second half of a Mamba layer: the norms of B and C, the scan and the gate.

With heads, as in PLaMo 2, the channels of a head share a time step, a rate and a skip, which makes
the scan an SSD.
"""

import math
from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, float32, spec_of
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import MASK, Examples, Input, InputChecker, Op, Results, Role, RunPart
from mlxkernels.ops.common import mamba
from mlxkernels.ops.layers import common
from mlxkernels.ops.layers.common import by_head
from mlxkernels.ops.layers.mamba_convolution import x_and_z
from mlxkernels.ops.selective_scan import declaration as selective_scan
from mlxkernels.ops.ssd import declaration as ssd


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T D", ACTIVATIONS)]  # after the convolution
    xz: Annotated[ShapedT, Input(Role.TOKENS, "B T 2D", ACTIVATIONS)]  # before it. Only z is read
    dt: Annotated[ShapedT, Input(Role.TOKENS, "B T H")]
    # It holds B and then C: at its end, or with heads at its start.
    projected: Annotated[ShapedT, Input(Role.TOKENS, "B T width")]
    A_log: Annotated[ShapedT, Input(Role.PARAMETER)]
    D: Annotated[ShapedT, Input(Role.PARAMETER, "H")]
    dt_bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "H")]
    B_weight: Annotated[ShapedT | None, Input(Role.PARAMETER, "N")]  # of its norm
    C_weight: Annotated[ShapedT | None, Input(Role.PARAMETER, "N")]
    state: Annotated[ShapedT | None, Input(Role.STATE)] = None
    mask: Annotated[ShapedT | None, MASK] = None


class Options(NamedTuple):
    N: int
    eps: float | None = None  # without it, B and C have no norm
    heads: int = 0
    dt_min: float = -math.inf
    dt_max: float = math.inf


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def first_of_B(inputs: Inputs[ShapedT], options: Options) -> int:
    """Where B starts in `projected`."""
    return 0 if options.heads else inputs.projected.shape[2] - 2 * options.N


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    (B, _, D), H = inputs.x.shape, options.heads
    return [spec_of(inputs.x), float32(B, *((H, D // H) if H else (D,)), options.N)]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x", "projected")
    sizes, H = checker.sizes, options.heads or checker.sizes["D"]
    checker.multiple("x has {} channels", sizes["D"], "{} heads", H)
    checker.count("the width of projected", sizes["width"], 2 * options.N)
    sizes |= {"2D": 2 * sizes["D"], "H": H, "P": sizes["D"] // H, "N": options.N}
    checker.shape("A_log", specs.A_log, sizes, "H" if options.heads else "D N")
    if specs.state is not None:
        checker.shape("state", specs.state, sizes, "B H P N" if options.heads else "B D N")


def parts(xp: Namespace, run: RunPart, inputs: Inputs[Array], options: Options) -> Results:
    (N, eps, H, dt_min, dt_max), mask, first = options, inputs.mask, first_of_B(inputs, options)
    pair = inputs.projected[..., first : first + 2 * N]
    if eps is not None:
        pair = common.without_masked(xp, pair, mask)
    B, C = xp.split(by_head(pair, 1), 2, axis=3)
    if eps is not None:
        B = common.rms_norm(xp, B, inputs.B_weight, eps)
        C = common.rms_norm(xp, C, inputs.C_weight, eps)
    x, z = inputs.x, x_and_z(xp, inputs.xz, H)[1]
    if H:
        x, z = by_head(x, H), by_head(z, H)
    A = common.decay_rates(xp, inputs.A_log)
    given = mamba.Inputs(x, inputs.dt, A, B, C, inputs.D, z, inputs.dt_bias, inputs.state, mask)
    y, state = run(ssd.OP if H else selective_scan.OP, given, mamba.Options(True, dt_min, dt_max))
    return y.reshape(inputs.x.shape), state


def describe(B: int, T: int, dtype: str, D: int, N: int) -> tuple[Inputs[Spec], Options]:
    x, xz, projected = (Spec((B, T, width), dtype) for width in (D, 2 * D, -(-D // 32) + 2 * N))
    A_log, skip = Spec((D, N), dtype), Spec((D,), dtype)
    return Inputs(x, xz, x, projected, A_log, skip, None, None, None, float32(B, D, N)), Options(N)


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """Short time steps and little skip, so that the carried state matters."""
    return noise._replace(dt=0.5 * noise.dt - 4, A_log=0.5 * noise.A_log, D=0.1 * noise.D)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    B, C = np.split(inputs.projected[..., -2 * options.N :], 2, axis=2)
    given = mamba.Inputs(inputs.x, inputs.dt, -np.exp(inputs.A_log), B, C, inputs.D)
    y, state = selective_scan.reference(given._replace(state=inputs.state), mamba.Options(True))
    z = np.split(inputs.xz, 2, axis=2)[1]
    return [y * z * common.sigmoid_reference(z), state]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="mamba_scan",
    record=Inputs,
    check=check,
    results=results,
    **common.made_of(parts, most_tokens=64),
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"D": 5120, "N": 16},  # Mamba-2.8B
        small_sizes=[{"D": 40, "N": 16}],
    ),
)
