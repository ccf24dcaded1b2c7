"""The first half of a Mamba layer: the convolution of the x in its first projection."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, dtype_name
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import MASK, Examples, Input, InputChecker, Op, Results, Role, RunPart
from mlxkernels.ops.layers import common
from mlxkernels.ops.layers.common import Convolution


class Inputs(NamedTuple, Generic[ShapedT]):
    xz: Annotated[ShapedT, Input(Role.TOKENS, "B T 2D", ACTIVATIONS)]
    weight: Annotated[ShapedT, Input(Role.PARAMETER, "D K one")]
    bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "D")]
    window: Annotated[ShapedT | None, Input(Role.STATE, "K-1 D")] = None
    mask: Annotated[ShapedT | None, MASK] = None

    @property
    def convolution(self) -> Convolution[ShapedT]:
        return Convolution(self.weight, self.bias, self.window)


class Options(NamedTuple):
    # Without heads, xz is x and then z. With them, as in PLaMo 2, a head has its z and then its x.
    heads: int = 0


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def x_and_z(xp: Namespace, xz: Array, heads: int) -> list[Array]:
    if not heads:
        return xp.split(xz, 2, axis=2)
    z, x = xp.split(common.by_head(xz, heads), 2, axis=3)
    return [common.flat(x), common.flat(z)]


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    xz = inputs.xz
    x = Spec((*xz.shape[:2], inputs.weight.shape[0]), dtype_name(xz))
    return [x, inputs.convolution.window_after(xz)]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    common.check_convolution(checker, "weight")
    checker.multiple(
        "the layer has {} channels", checker.sizes["D"], "{} heads", options.heads or 1
    )
    checker.sizes["2D"] = 2 * checker.sizes["D"]


def parts(xp: Namespace, run: RunPart, inputs: Inputs[Array], options: Options) -> Results:
    x, _ = x_and_z(xp, inputs.xz, options.heads)
    return common.convolve(run, x, inputs.convolution, inputs.mask)


def describe(B: int, T: int, dtype: str, D: int) -> tuple[Inputs[Spec], Options]:
    xz, weight, window = (Spec(shape, dtype) for shape in ((B, T, 2 * D), (D, 4, 1), (B, 3, D)))
    return Inputs(xz, weight, None, window), Options()


def reference(inputs: Inputs[HostArray], options: Options) -> tuple[HostArray, ...]:
    return common.convolution_reference(np.split(inputs.xz, 2, axis=2)[0], inputs.convolution)


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="mamba_convolution",
    record=Inputs,
    check=check,
    results=results,
    **common.made_of(parts),
    examples=Examples(
        describe=describe,
        reference=reference,
        real_sizes={"D": 5120},  # Mamba-2.8B
        small_sizes=[{"D": 40}],
    ),
)
