"""LFM2's layer: a short convolution without an activation, between two gates."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, dtype_name
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import MASK, Examples, Input, InputChecker, Op, Results, Role, RunPart
from mlxkernels.ops.causal_conv1d import declaration as causal_conv1d
from mlxkernels.ops.layers import common
from mlxkernels.ops.layers.common import Convolution

_NO_ACTIVATION = causal_conv1d.Options(silu=False)


class Inputs(NamedTuple, Generic[ShapedT]):
    # The gate before the convolution, the gate after it, and the values.
    projected: Annotated[ShapedT, Input(Role.TOKENS, "B T 3D", ACTIVATIONS)]
    weight: Annotated[ShapedT, Input(Role.PARAMETER, "D K one")]
    bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "D")]
    window: Annotated[ShapedT | None, Input(Role.STATE, "K-1 D")] = None
    mask: Annotated[ShapedT | None, MASK] = None

    @property
    def convolution(self) -> Convolution[ShapedT]:
        return Convolution(self.weight, self.bias, self.window)


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], None]


def results(inputs: Inputs[ShapedT], options: None) -> list[Spec]:
    projected = inputs.projected
    y = Spec((*projected.shape[:2], inputs.weight.shape[0]), dtype_name(projected))
    return [y, inputs.convolution.window_after(projected)]


def check(checker: InputChecker, specs: Inputs[Spec], options: None) -> None:
    common.check_convolution(checker, "weight")
    checker.sizes["3D"] = 3 * checker.sizes["D"]


def parts(xp: Namespace, run: RunPart, inputs: Inputs[Array], options: None) -> Results:
    projected, weight, bias, window, mask = inputs
    before, after, values = xp.split(common.without_masked(xp, projected, mask), 3, axis=2)
    taps = weight.reshape(weight.shape[:2])
    given = causal_conv1d.Inputs(before * values, taps, bias, window, mask)
    y, window = run(causal_conv1d.OP, given, _NO_ACTIVATION)
    return after * y, window


def describe(B: int, T: int, dtype: str, D: int) -> tuple[Inputs[Spec], None]:
    shapes = (B, T, 3 * D), (D, 3, 1), (B, 2, D)
    projected, weight, window = (Spec(shape, dtype) for shape in shapes)
    return Inputs(projected, weight, None, window), None


def reference(inputs: Inputs[HostArray], options: None) -> tuple[HostArray, ...]:
    before, after, values = np.split(inputs.projected, 3, axis=2)
    given = causal_conv1d.Inputs(before * values, inputs.weight[..., 0], state=inputs.window)
    y, window = causal_conv1d.reference(given, _NO_ACTIVATION)
    return after * y, window


OP = Op[Inputs[Array], Inputs[Spec], None](
    name="gated_convolution",
    record=Inputs,
    check=check,
    results=results,
    **common.made_of(parts),
    examples=Examples(
        describe=describe,
        reference=reference,
        real_sizes={"D": 2048},  # LFM2-1.2B
        small_sizes=[{"D": 40}],
    ),
)
