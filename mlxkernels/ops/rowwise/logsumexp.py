"""The log-sum-exp of each token's logits. Less the logit of a target, it is the cross-entropy."""

from typing import Annotated, Any, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T V", ACTIVATIONS)]
    # A negative one counts from the end, and a bad one gives NaN.
    targets: Annotated[ShapedT | None, Input(Role.TOKENS, "B T", ("int32", "uint32"))] = None


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], None]


def check(checker: InputChecker, specs: Any, options: object) -> None:
    checker.match("x")
    checker.not_empty("x", specs.x, 2, "one logit")


def definition(xp: Namespace, inputs: Inputs[Array], options: None) -> Results:
    x = inputs.x.astype(xp.float32)
    top = xp.clip(x.max(axis=2, keepdims=True), -3e38, 3e38)
    y = xp.log(xp.exp(x - top).sum(axis=2))
    if inputs.targets is not None:
        is_target = xp.arange(x.shape[2]) == (inputs.targets % x.shape[2])[..., None]
        top = top - xp.where(is_target, x, 0.0).sum(axis=2, keepdims=True)
        V, targets = x.shape[2], inputs.targets.astype(xp.int32)
        y = y * xp.where((targets >= -V) & (targets < V), 1.0, float("nan"))
    return ((y + top.squeeze(2)).astype(inputs.x.dtype),)


def describe(B: int, T: int, dtype: str, V: int) -> tuple[Inputs[Spec], None]:
    return Inputs(Spec((B, T, V), dtype), Spec((B, T), "int32")), None


def condition(
    noise: Inputs[HostArray], options: None, random: np.random.Generator
) -> Inputs[HostArray]:
    return noise._replace(targets=random.integers(noise.x.shape[2], size=noise.x.shape[:2]))


def reference(inputs: Inputs[HostArray], options: None) -> list[HostArray]:
    chosen = np.take_along_axis(inputs.x, np.array(inputs.targets)[..., None], axis=2)
    return [np.logaddexp.reduce(inputs.x - chosen, axis=2)]


OP = Op[Inputs[Array], Inputs[Spec], None](
    name="logsumexp",
    record=Inputs,
    check=check,
    results=lambda specs, options: [Spec(specs.x.shape[:2], specs.x.dtype)],
    definition=definition,
    falls_back=True,
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"V": 248320},  # Qwen3.5
        small_sizes=[{"V": 1100}],
    ),
)
