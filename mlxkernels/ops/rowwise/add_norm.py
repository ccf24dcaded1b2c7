"""A residual sum, and the RMS norm with which the next layer begins."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, spec_of
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role
from mlxkernels.ops.common.sequence import promoted
from mlxkernels.ops.rowwise import norm


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T D", ACTIVATIONS)]
    residual: Annotated[ShapedT, Input(Role.TOKENS, "B T D", ACTIVATIONS)]
    weight: Annotated[ShapedT | None, Input(Role.PARAMETER, "D", ACTIVATIONS)] = None


class Options(NamedTuple):
    eps: float


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    """The sum, and the norm of that sum as it was rounded. A wider weight widens the norm."""
    return [spec_of(inputs.x), Spec(inputs.x.shape, promoted(inputs))]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x")
    checker.dtype("residual", specs.residual, [specs.x.dtype])
    checker.number("eps", options.eps)


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> Results:
    total = inputs.x + inputs.residual
    given = norm.Inputs(total, weight=inputs.weight)
    return total, *norm.definition(xp, given, norm.Options(options.eps))


def describe(B: int, T: int, dtype: str, D: int) -> tuple[Inputs[Spec], Options]:
    x = Spec((B, T, D), dtype)
    return Inputs(x, x, Spec((D,), dtype)), Options(1e-6)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    total = inputs.x + inputs.residual
    size = np.sqrt(np.mean(total**2, axis=2, keepdims=True) + options.eps)
    return [total, total / size * np.array(inputs.weight)]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="add_norm",
    record=Inputs,
    check=check,
    results=results,
    definition=definition,
    falls_back=True,
    examples=Examples(
        describe=describe,
        reference=reference,
        real_sizes={"D": 2560},  # Qwen3.5-4B
        small_sizes=[{"D": 136}],
    ),
)
