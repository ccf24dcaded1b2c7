"""Lightning attention: the norms and RoPE of q and k, the recurrence, and a gated norm.

The recurrence is `S = exp(slope) * S + outer(v, k); y = scale * S @ q`. That is SSD with a time
step of 1 and a group for each head, in which v is x, k is B and q is C.
"""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import (
    Array,
    HostArray,
    Namespace,
    ShapedT,
    Spec,
    cast,
    dtype_name,
    float32,
)
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import MASK, Examples, Input, InputChecker, Op, Results, Role, RunPart
from mlxkernels.ops.common import mamba
from mlxkernels.ops.common.sequence import sigmoid
from mlxkernels.ops.layers import common
from mlxkernels.ops.rowwise import rope
from mlxkernels.ops.ssd import declaration as ssd

_OF_SSD = mamba.Options()


class Inputs(NamedTuple, Generic[ShapedT]):
    projected: Annotated[ShapedT, Input(Role.TOKENS, "B T 3HD", ACTIVATIONS)]  # q, k and v
    z: Annotated[ShapedT, Input(Role.TOKENS, "B T HD", ACTIVATIONS)]
    # Each token has its own, so that a rollback can cut and join calls.
    positions: Annotated[ShapedT, Input(Role.TOKENS, "B T", ["int32"])]
    slopes: Annotated[ShapedT, Input(Role.PARAMETER, "H")]
    q_weight: Annotated[ShapedT | None, Input(Role.PARAMETER, "D")]  # without it there is no norm
    k_weight: Annotated[ShapedT | None, Input(Role.PARAMETER, "D")]
    norm_weight: Annotated[ShapedT, Input(Role.PARAMETER, "HD")]
    state: Annotated[ShapedT | None, Input(Role.STATE, "H D D")] = None  # values by keys
    mask: Annotated[ShapedT | None, MASK] = None


class Options(NamedTuple):
    scale: float
    norm_groups: int
    eps: float
    head_eps: float = 0.0  # of the norms of q and k
    rotation: rope.Options | None = None  # which has a base


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    (B, _, width), (H,) = inputs.z.shape, inputs.slopes.shape
    y = Spec(inputs.z.shape, dtype_name(inputs.projected))
    return [y, float32(B, H, width // H, width // H)]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("z", "slopes")
    width, H = checker.sizes["HD"], checker.sizes["H"]
    checker.not_empty("z", specs.z, 2, "one channel")
    checker.multiple("z has {} channels", width, "{} heads", H)
    checker.multiple("z has {} channels", width, "{} norm groups", options.norm_groups)
    checker.sizes |= {"D": width // H, "3HD": 3 * width}
    if options.rotation is not None:
        rope.check_rotation(checker, None, options.rotation)


def _turned(xp: Namespace, x: Array, positions: Array, rotation: rope.Options) -> Array:
    """Each token counts as a row, which has an offset of its own."""
    B, T, H, D = x.shape
    rows, offset = x.reshape(B * T, H, 1, D), cast(xp, positions.reshape(B * T), "int32")
    if hasattr(xp, "fast"):
        dims, traditional, base, scale = rotation
        rows = xp.fast.rope(
            rows, dims, traditional=traditional, base=base, scale=scale, offset=offset
        )
    else:
        (rows,) = rope.definition(xp, rope.Inputs(rows, offset), rotation)
    return rows.reshape(x.shape)


def parts(xp: Namespace, run: RunPart, inputs: Inputs[Array], options: Options) -> Results:
    projected, z = (common.without_masked(xp, x, inputs.mask) for x in inputs[:2])
    q, k, v = (common.by_head(x, inputs.slopes.size) for x in xp.split(projected, 3, axis=2))

    def prepared(x: Array, weight: Array | None) -> Array:
        if weight is not None:
            x = common.rms_norm(xp, x, weight, options.head_eps)
        if options.rotation is not None:
            x = _turned(xp, x, inputs.positions, options.rotation)
        return x

    q, k = prepared(q, inputs.q_weight) * options.scale, prepared(k, inputs.k_weight)
    steps = xp.ones(v.shape[:3], xp.float32)
    given = mamba.Inputs(v, steps, inputs.slopes, k, q, state=inputs.state, mask=inputs.mask)
    y, state = run(ssd.OP, given, _OF_SSD)
    groups = common.by_head(common.flat(y), options.norm_groups)
    normed = inputs.norm_weight * common.flat(common.rms_norm(xp, groups, None, options.eps))
    gate = xp.sigmoid(z) if hasattr(xp, "sigmoid") else sigmoid(xp, z)
    return cast(xp, normed * gate, dtype_name(projected)), state


def describe(
    B: int, T: int, dtype: str, H: int, D: int, groups: int
) -> tuple[Inputs[Spec], Options]:
    tokens = Spec((B, T, 3 * H * D), dtype), Spec((B, T, H * D), dtype), Spec((B, T), "int32")
    weights = Spec((D,), dtype), Spec((D,), dtype), Spec((H * D,), dtype)
    options = Options(D**-0.5, groups, 1e-6, 1e-6, rope.Options(D // 2, False, 1e4))
    return Inputs(*tokens, float32(H), *weights, float32(B, H, D, D)), options


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """Angles stay small, since the parts take them in float32."""
    return noise._replace(positions=noise.positions % 16, slopes=-0.1 * abs(noise.slopes))


def reference(inputs: Inputs[HostArray], options: Options) -> tuple[HostArray, ...]:
    (B, T, _), state = inputs.z.shape, np.array(inputs.state)
    q, k, v = np.split(inputs.projected.reshape(B * T, -1, 1, state.shape[3]), 3, axis=1)
    assert options.rotation is not None
    turned = []
    for x, weight in [(q, inputs.q_weight), (k, inputs.k_weight)]:
        normed = common.norm_reference(x, options.head_eps) * np.array(weight)
        turned += rope.reference(rope.Inputs(normed, inputs.positions.ravel()), options.rotation)
    q, k, v = (x.reshape(B, T, *state.shape[1:3]) for x in (*turned, v))
    y, decay = np.empty(v.shape), np.exp(inputs.slopes)[:, None, None]
    for t in range(T):
        state = decay * state + v[:, t, :, :, None] * k[:, t, :, None, :]
        y[:, t] = options.scale * np.einsum("bhvk,bhk->bhv", state, q[:, t])
    y = common.norm_reference(y.reshape(B, T, options.norm_groups, -1), options.eps)
    return y.reshape(B, T, -1) * inputs.norm_weight * common.sigmoid_reference(inputs.z), state


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="lightning_layer",
    record=Inputs,
    check=check,
    results=results,
    **common.made_of(parts),
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"H": 16, "D": 128, "groups": 4},  # Ring-mini-linear-2.0
        small_sizes=[{"H": 4, "D": 16, "groups": 2}],
    ),
)
