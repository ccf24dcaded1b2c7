"""A router's work after its product: it scores the experts, and gives the best with their weights.

The best comes first. A NaN counts as the largest score, so that it reaches the result.
"""

import math
from typing import Annotated, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, cast, float32
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Results, Role
from mlxkernels.ops.common.sequence import sigmoid

# With the last, the logits are the scores, and the softmax is taken over the chosen experts alone.
SOFTMAX, SIGMOID, LOGITS = SCORINGS = "softmax", "sigmoid", "logits"
_TINY = 1e-20  # keeps a sum of scores from being zero


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T E", ACTIVATIONS)]
    # It is added to the scores for the choice, and not for the weights.
    bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "E", ACTIVATIONS)] = None


class Options(NamedTuple):
    top_k: int
    scoring: str = SOFTMAX
    # Of the weights. Scores are rounded to it before they are compared, as in mlx-lm.
    dtype: str = "float32"
    normalises: bool = True  # the weights sum to one, before the scale
    last_wins: bool = False  # among equal scores. Otherwise the first does
    scale: float = 1.0
    # The groups are ranked by the sum of their two best scores, and the later of equal ones is
    # ahead. Outside the best `kept_groups`, every score counts as zero.
    groups: int = 1
    kept_groups: int = 1


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def results(specs: Inputs[Spec], options: Options) -> list[Spec]:
    shape = (*specs.x.shape[:2], options.top_k)
    return [Spec(shape, "uint32"), Spec(shape, options.dtype)]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x")
    E = checker.sizes["E"]
    checker.count("top_k", options.top_k, 1, E)
    for name, allowed in (("scoring", SCORINGS), ("dtype", ACTIVATIONS)):
        if (value := getattr(options, name)) not in allowed:
            raise checker.value_error(f"{name} is {value!r}; expected {' or '.join(allowed)}.")
    checker.count("groups", options.groups, 1, max(E // 2, 1))
    checker.multiple("x has {} experts", E, "groups={}", options.groups)
    checker.count("kept_groups", options.kept_groups, 1, options.groups)


def _best_first(xp: Namespace, keys: Array, last_wins: bool) -> Array:
    """Both libraries' sorts keep equal keys in their order."""
    order: Array = xp.argsort(keys, axis=2)[..., ::-1] if last_wins else xp.argsort(-keys, axis=2)
    return order


def _within_best_groups(xp: Namespace, keys: Array, options: Options) -> Array:
    grouped = keys.reshape(*keys.shape[:2], options.groups, -1)
    merits = xp.sort(grouped, axis=3)[..., -2:].sum(axis=3)
    is_kept = xp.argsort(_best_first(xp, merits, True), axis=2) < options.kept_groups
    kept: Array = xp.where(is_kept[..., None], grouped, 0.0).reshape(keys.shape)
    return kept


def _softmax(xp: Namespace, x: Array) -> Array:
    odds = xp.exp(x - xp.max(x, axis=2, keepdims=True))
    shares: Array = odds / odds.sum(axis=2, keepdims=True)
    return shares


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> Results:
    scores = inputs.x.astype(xp.float32)
    if options.scoring != LOGITS:
        scores = _softmax(xp, scores) if options.scoring == SOFTMAX else sigmoid(xp, scores)
    scores = cast(xp, scores, options.dtype).astype(xp.float32)
    keys = scores if inputs.bias is None else scores + inputs.bias
    keys = xp.where(xp.isnan(keys), math.inf, keys)
    if options.kept_groups < options.groups:
        keys = _within_best_groups(xp, keys, options)
    indices = _best_first(xp, keys, options.last_wins)[..., : options.top_k]
    weights = xp.take_along_axis(scores, indices, axis=2)
    if options.scoring == LOGITS:
        weights = _softmax(xp, weights)
    elif options.normalises:
        weights = weights / (weights.sum(axis=2, keepdims=True) + _TINY)
    return indices.astype(xp.uint32), cast(xp, weights * options.scale, options.dtype)


def describe(
    B: int, T: int, dtype: str, E: int, top_k: int, groups: int
) -> tuple[Inputs[Spec], Options]:
    """Without groups it is Qwen's router, and with them DeepSeek's."""
    x = Spec((B, T, E), dtype)
    if groups == 1:
        return Inputs(x), Options(top_k, SOFTMAX, dtype, last_wins=True)
    options = Options(top_k, SIGMOID, scale=2.5, groups=groups, kept_groups=groups // 2)
    return Inputs(x, float32(E)), options


def condition(
    noise: Inputs[HostArray], options: Options, random: np.random.Generator
) -> Inputs[HostArray]:
    """A token's logits are evenly spaced, so that no choice turns on a rounding."""
    x = 8 * np.argsort(noise.x, axis=2) / noise.x.shape[2] - 4
    return Inputs(x, None if noise.bias is None else 0.1 * noise.bias)


def reference(inputs: Inputs[HostArray], options: Options) -> list[HostArray]:
    odds = np.exp(inputs.x)
    keys = scores = odds / (1 + odds) if options.scoring == SIGMOID else odds
    if inputs.bias is not None:
        grouped = (scores + inputs.bias).reshape(*odds.shape[:2], options.groups, -1)
        merits = np.sort(grouped)[..., -2:].sum(axis=3)
        is_kept = merits >= np.sort(merits)[..., -options.kept_groups, None]
        keys = (grouped * is_kept[..., None]).reshape(odds.shape)
    indices = np.argsort(-keys)[..., : options.top_k]
    weights = np.take_along_axis(scores, indices, axis=2)
    return [indices, options.scale * weights / weights.sum(axis=2, keepdims=True)]


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="router",
    record=Inputs,
    check=check,
    results=results,
    definition=definition,
    no_gradient=lambda specs, options: "The router's op serves decoding, and has no gradient.",
    falls_back=True,
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        decode=lambda xp, found, options: [found[0].astype(xp.float32), found[1]],
        real_sizes={"E": 256, "top_k": 8, "groups": 1},  # Qwen3.5-35B-A3B
        small_sizes=[{"E": 40, "top_k": 3, "groups": groups} for groups in (1, 4)],
    ),
)
