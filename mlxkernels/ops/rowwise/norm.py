"""An RMS norm, a gate, or both: rms_norm(x) * weight * silu(z)."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, cast
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role
from mlxkernels.ops.common.sequence import promoted, sigmoid


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T D|B T H D", ACTIVATIONS)]
    z: Annotated[ShapedT | None, Input(Role.TOKENS, None, ACTIVATIONS)] = None
    weight: Annotated[ShapedT | None, Input(Role.PARAMETER, None, ACTIVATIONS)] = None


class Options(NamedTuple):
    eps: float | None = None  # without it there is no norm
    silu_gate: bool = True  # or else the gate is a sigmoid
    dtype: str | None = None  # of the result, where that does not follow from the inputs


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    return [Spec(inputs.x.shape, options.dtype or promoted(inputs))]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x")
    axes = "B T D" if specs.x.ndim == 3 else "B T H D"
    if specs.z is not None:
        checker.shape("z", specs.z, checker.sizes, axes)
    if specs.weight is not None:
        checker.shape("weight", specs.weight, checker.sizes, "D", axes[4:])


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> Results:
    y = inputs.x.astype(xp.float32)
    if options.eps is not None:
        y = y / xp.sqrt((y * y).mean(axis=-1, keepdims=True) + options.eps)
    if inputs.weight is not None:
        y = y * inputs.weight
    if inputs.z is not None:
        z = inputs.z.astype(xp.float32)
        y = y * sigmoid(xp, z) * (z if options.silu_gate else 1.0)
    return (cast(xp, y, results(inputs, options)[0].dtype),)


def describe(B: int, T: int, dtype: str, H: int, D: int) -> tuple[Inputs[Spec], Options]:
    x = Spec((B, T, H, D), dtype)
    return Inputs(x, x, Spec((D,), dtype)), Options(1e-6)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    x, z, weight = map(np.array, inputs)
    size = np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + (options.eps or 0))
    return [x / size * weight * z / (1 + np.exp(-z))]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="gated_norm",
    record=Inputs,
    check=check,
    results=results,
    definition=definition,
    falls_back=True,
    examples=Examples(
        describe=describe,
        reference=reference,
        real_sizes={"H": 16, "D": 128},  # Qwen3.5-0.8B
        small_sizes=[{"H": 2, "D": 40}],
    ),
)
