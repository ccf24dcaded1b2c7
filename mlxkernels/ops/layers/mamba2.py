"""The Mamba-2 layer: convolution, SSD, the gate and the norm."""

import math
from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, dtype_name, float32
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import MASK, Examples, Input, InputChecker, Op, Results, Role, RunPart
from mlxkernels.ops.common import mamba
from mlxkernels.ops.layers import common
from mlxkernels.ops.layers.common import Convolution, by_head, flat
from mlxkernels.ops.rowwise import norm
from mlxkernels.ops.ssd import declaration as ssd


class Inputs(NamedTuple, Generic[ShapedT]):
    # z; then x, B and C, which are convolved; then dt.
    projected: Annotated[ShapedT, Input(Role.TOKENS, "B T width", ACTIVATIONS)]
    weight: Annotated[ShapedT, Input(Role.PARAMETER, "C K one")]
    bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "C")]
    A_log: Annotated[ShapedT, Input(Role.PARAMETER, "H")]
    D: Annotated[ShapedT, Input(Role.PARAMETER, "H")]
    dt_bias: Annotated[ShapedT, Input(Role.PARAMETER, "H")]
    # Without it there is no norm.
    norm_weight: Annotated[ShapedT | None, Input(Role.PARAMETER, "inner")]
    window: Annotated[ShapedT | None, Input(Role.STATE, "K-1 C")] = None
    state: Annotated[ShapedT | None, Input(Role.STATE, "H P N")] = None
    mask: Annotated[ShapedT | None, MASK] = None

    @property
    def convolution(self) -> Convolution[ShapedT]:
        return Convolution(self.weight, self.bias, self.window)


class Options(NamedTuple):
    groups: int  # of B and C
    dt_min: float = 0.0
    dt_max: float = math.inf
    eps: float = 1e-5
    norm_groups: int = 1  # equal parts of the channels, each with a norm of its own
    gate_last: bool = False  # the gate follows the norm

    @property
    def of_ssd(self) -> mamba.Options:
        return mamba.Options(True, self.dt_min, self.dt_max)


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


class Sizes(NamedTuple):
    H: int
    P: int
    G: int
    N: int


def sizes_of(inputs: Inputs[ShapedT], options: Options) -> Sizes:
    H, C = inputs.A_log.size, inputs.weight.shape[0]
    inner = inputs.projected.shape[2] - C - H
    return Sizes(H, inner // H, options.groups, (C - inner) // (2 * options.groups))


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    x, (H, P, _, N) = inputs.projected, sizes_of(inputs, options)
    y = Spec((*x.shape[:2], H * P), dtype_name(x))
    return [y, inputs.convolution.window_after(x), float32(x.shape[0], H, P, N)]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("projected", "A_log")
    common.check_convolution(checker, "weight")
    sizes, (H, P, G, N) = checker.sizes, sizes_of(specs, options)
    if min(P, N) < 1 or (sizes["C"], sizes["width"]) != (H * P + 2 * G * N, H * P + sizes["C"] + H):
        raise checker.value_error(
            f"a projection to {sizes['width']} and a convolution of {sizes['C']} channels do not "
            f"fit {H} heads in {G} groups."
        )
    checker.multiple("the layer has {} heads", H, "its {} groups", G)
    checker.multiple("the layer has {} channels", H * P, "its {} norms", options.norm_groups)
    sizes |= {"P": P, "N": N, "inner": H * P}


def _normed(
    run: RunPart, y: Array, z: Array | None, weight: Array | None, options: Options
) -> Array:
    """`y` after its norm, if it has a weight, and then its gate, if there is one."""
    if weight is None and z is None:
        return y
    groups, eps = options.norm_groups, None if weight is None else options.eps
    if weight is not None and groups > 1:
        weight = weight.reshape(groups, -1)
    given = norm.Inputs(by_head(y, groups), None if z is None else by_head(z, groups), weight)
    return flat(run(norm.OP, given, norm.Options(eps, dtype=dtype_name(y)))[0])


def parts(xp: Namespace, run: RunPart, inputs: Inputs[Array], options: Options) -> Results:
    (H, P, G, N), mask = sizes_of(inputs, options), inputs.mask
    z, mixed, dt = xp.split(inputs.projected, [H * P, 2 * H * P + 2 * G * N], axis=2)
    convolved, window = common.convolve(run, mixed, inputs.convolution, mask)
    x, B, C = map(by_head, xp.split(convolved, [H * P, H * P + G * N], axis=2), (H, G, G))
    A, gate = common.decay_rates(xp, inputs.A_log), None if options.gate_last else by_head(z, H)
    given = mamba.Inputs(x, dt, A, B, C, inputs.D, gate, inputs.dt_bias, inputs.state, mask)
    y, state = run(ssd.OP, given, options.of_ssd)
    last_gate = common.without_masked(xp, z, mask) if options.gate_last else None
    return _normed(run, flat(y), last_gate, inputs.norm_weight, options), window, state


def describe(
    B: int, T: int, dtype: str, H: int, P: int, G: int, N: int
) -> tuple[Inputs[Spec], Options]:
    C = H * P + 2 * G * N
    shapes = (B, T, H * P + C + H), (C, 4, 1), (H,), (H * P,), (B, 3, C)
    projected, weight, by_heads, scales, window = (Spec(shape, dtype) for shape in shapes)
    state, per_head = float32(B, H, P, N), (by_heads, by_heads, by_heads)
    return Inputs(projected, weight, None, *per_head, scales, window, state), Options(G)


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """Short time steps and little skip, so that the carried state matters."""
    return noise._replace(A_log=0.2 * noise.A_log, D=0.1 * noise.D, dt_bias=0.2 * noise.dt_bias - 4)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    (rows, T, _), (H, P, G, N) = inputs.projected.shape, sizes_of(inputs, options)
    z, mixed, dt = np.split(inputs.projected, [H * P, -H], axis=2)
    convolved, window = common.convolution_reference(mixed, inputs.convolution)
    x, B, C = np.split(convolved, [H * P, -G * N], axis=2)
    x, B, C = x.reshape(rows, T, H, P), B.reshape(rows, T, G, N), C.reshape(rows, T, G, N)
    A = -np.exp(inputs.A_log)
    given = mamba.Inputs(x, dt + inputs.dt_bias, A, B, C, inputs.D, state=inputs.state)
    y, state = ssd.reference(given, options.of_ssd)
    gated = y.reshape(z.shape) * z * common.sigmoid_reference(z)
    return [common.norm_reference(gated, options.eps) * np.array(inputs.norm_weight), window, state]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="mamba2_layer",
    record=Inputs,
    check=check,
    results=results,
    **common.made_of(parts),
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"H": 80, "P": 64, "G": 1, "N": 128},  # Mamba-2-2.7B
        small_sizes=[{"H": 2, "P": 16, "G": 1, "N": 32}],
    ),
)
