"""Each token's row of a dense or quantized table."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role
from mlxkernels.ops.linear.weights import Layout, dequantized

_FOR_EACH_GROUP = Input(Role.PARAMETER, "V groups", ACTIVATIONS)


class Inputs(NamedTuple, Generic[ShapedT]):
    # A negative token counts from the end, and a bad one gives NaN.
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T", ("int32", "uint32"))]
    weight: Annotated[ShapedT, Input(Role.PARAMETER, "V stored", (*ACTIVATIONS, "uint32"))]
    scales: Annotated[ShapedT | None, _FOR_EACH_GROUP] = None
    biases: Annotated[ShapedT | None, _FOR_EACH_GROUP] = None


Options: TypeAlias = Layout | None  # None for a dense table
Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def results(inputs: Inputs[ShapedT], layout: Options) -> list[Spec]:
    width = inputs.weight.shape[1] * 32 // (layout.bits if layout else 32)
    numbers = inputs.weight if inputs.scales is None else inputs.scales
    return [Spec((*inputs.x.shape, width), numbers.dtype)]


def check(checker: InputChecker, specs: Inputs[Spec], layout: Options) -> None:
    checker.match("weight")
    for axis in range(2):
        checker.not_empty("weight", specs.weight, axis, "one row and one column")
    checker.dtype("weight", specs.weight, ["uint32"] if layout else ACTIVATIONS)
    given = {specs.scales is not None, specs.biases is not None, layout is not None}
    if len(given) > 1 or (layout and layout.mode != "affine"):
        raise checker.value_error("a quantized table must be affine, with scales and biases.")
    if layout:
        held, in_group = 32 * specs.weight.shape[1], layout.bits * layout.group
        checker.multiple("a row of weight has {} bits", held, "the {} of a group", in_group)
        checker.sizes["groups"] = held // in_group


def definition(xp: Namespace, inputs: Inputs[Array], layout: Options) -> Results:
    (x, weight, scales, biases), V = inputs, len(inputs.weight)
    tokens = x.astype(xp.int32)
    y = weight[tokens % V]
    if layout and scales is not None and biases is not None:
        y = dequantized(xp, y, scales[tokens % V], biases[tokens % V], layout).astype(scales.dtype)
    return (xp.where(((tokens >= -V) & (tokens < V))[..., None], y, float("nan")),)


def describe(B: int, T: int, dtype: str, V: int, D: int) -> tuple[Inputs[Spec], Options]:
    words, groups = Spec((V, D // 8), "uint32"), Spec((V, D // 64), dtype)
    return Inputs(Spec((B, T), "int32"), words, groups, groups), Layout("affine", 4, 64)


def condition(
    noise: Inputs[HostArray], layout: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    return noise._replace(x=random.integers(len(noise.weight), size=noise.x.shape))


def reference(inputs: Inputs[HostArray], layout: Options) -> list[HostArray]:
    words, scales, biases = (np.array(table)[inputs.x] for table in inputs[1:])
    codes = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(*scales.shape, -1)
    return [(codes * scales[..., None] + biases[..., None]).reshape(*inputs.x.shape, -1)]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="embedding",
    record=Inputs,
    check=check,
    results=results,
    definition=definition,
    no_gradient=lambda specs, layout: "The lookup of a token cannot be differentiated.",
    falls_back=True,
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"V": 49152, "D": 576},  # SmolLM2-135M
        small_sizes=[{"V": 50, "D": 128}],
    ),
)
