"""What attention does to its queries and keys: an RMS norm of each head, and then RoPE."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, cast
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role
from mlxkernels.ops.common.sequence import promoted
from mlxkernels.ops.rowwise import norm, rope

_WEIGHT = Input(Role.PARAMETER, "D", ACTIVATIONS)


class Inputs(NamedTuple, Generic[ShapedT]):
    q: Annotated[ShapedT, Input(Role.TOKENS, "B T Hq D", ACTIVATIONS)]
    k: Annotated[ShapedT, Input(Role.TOKENS, "B T Hk D", ACTIVATIONS)]
    q_weight: Annotated[ShapedT | None, _WEIGHT]
    k_weight: Annotated[ShapedT | None, _WEIGHT]
    offset: Annotated[ShapedT, rope.OFFSET]
    periods: Annotated[ShapedT | None, rope.PERIODS] = None


class Options(NamedTuple):
    eps: float
    dims: int  # this and the rest are RoPE's
    traditional: bool
    base: float | None
    scale: float = 1.0

    @property
    def of_rope(self) -> rope.Options:
        return rope.Options(self.dims, self.traditional, self.base, self.scale)


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def _with_weights(inputs: Inputs[ShapedT]) -> list[tuple[ShapedT, ShapedT | None]]:
    return [(inputs.q, inputs.q_weight), (inputs.k, inputs.k_weight)]


def results(inputs: Inputs[ShapedT], options: Options) -> list[Spec]:
    """The heads come before the tokens, as attention takes them. A wider weight widens a result."""
    B, T, _, D = inputs.q.shape
    return [Spec((B, x.shape[2], T, D), promoted([x, w])) for x, w in _with_weights(inputs)]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("q", "k")
    checker.not_empty("q", specs.q, 2, "one head")
    checker.not_empty("k", specs.k, 2, "one head")
    checker.number("eps", options.eps)
    rope.check_rotation(checker, specs.periods, options.of_rope)


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> Results:
    found, unrounded = [], norm.Options(options.eps, dtype="float32")
    for (x, weight), spec in zip(_with_weights(inputs), results(inputs, options), strict=True):
        (normed,) = norm.definition(xp, norm.Inputs(x, weight=weight), unrounded)
        given = rope.Inputs(normed.swapaxes(1, 2), inputs.offset, inputs.periods)
        (turned,) = rope.definition(xp, given, options.of_rope)
        found.append(cast(xp, turned, spec.dtype))
    return found


def describe(
    B: int, T: int, dtype: str, Hq: int, Hk: int, D: int, dims: int
) -> tuple[Inputs[Spec], Options]:
    q, k, weight = (Spec(shape, dtype) for shape in ((B, T, Hq, D), (B, T, Hk, D), (D,)))
    return Inputs(q, k, weight, weight, Spec((B,), "int32")), Options(1e-6, dims, False, 1e4)


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """Angles stay small, since the definition takes them in float32."""
    periods = None if noise.periods is None else 1 + noise.periods**2
    return noise._replace(offset=np.asarray(noise.offset % 16), periods=periods)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    found = []
    for x, weight in _with_weights(inputs):
        normed = x / np.sqrt(np.mean(x**2, axis=3, keepdims=True) + options.eps) * np.array(weight)
        found += rope.reference(rope.Inputs(normed.swapaxes(1, 2), inputs.offset), options.of_rope)
    return found


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="norm_rope",
    record=Inputs,
    check=check,
    results=results,
    definition=definition,
    falls_back=True,
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"Hq": 16, "Hk": 4, "D": 256, "dims": 64},  # Qwen3.5-4B
        small_sizes=[{"Hq": 2, "Hk": 1, "D": 40, "dims": 36}],
    ),
)
