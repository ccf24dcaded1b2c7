"""A sampler's two passes over the vocabulary: keeping the likeliest tokens, and picking one."""

import math
from typing import Annotated, Generic, NamedTuple

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace, ShapedT, Spec, float32, spec_of
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, Op, Results, Role
from mlxkernels.ops.rowwise.logsumexp import check

_LOGITS = Input(Role.TOKENS, "B T V", ACTIVATIONS)
_REAL_SIZES = {"V": 248320}  # Qwen3.5


class Logits(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, _LOGITS]


class Top(NamedTuple):
    """Which logits stay. The others become minus infinity."""

    number: int = 0  # the largest so many, and of equal ones the first
    # Without a number: those above which lies less than this share of probability.
    mass: float = 0.0


class Draws(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, _LOGITS]
    # The token is the first at which the summed probability passes this number from [0, 1).
    # Without it, the token is the first of the likeliest.
    uniform: Annotated[ShapedT | None, Input(Role.TOKENS, "B T", ["float32"])] = None


def _odds(xp: Namespace, x: Array, temperature: float = 1.0) -> Array:
    x = x.astype(xp.float32)
    return xp.exp((x - x.max(axis=2, keepdims=True)) / temperature)


def _keep_top(xp: Namespace, inputs: Logits[Array], top: Top) -> Results:
    """A row with a NaN stays whole, so that the next step meets the NaN too."""
    x = inputs.x
    order, has_nan = xp.argsort(-x, axis=2), xp.isnan(x).any(axis=2, keepdims=True)
    if top.number:
        return (xp.where(has_nan | (xp.argsort(order, axis=2) < top.number), x, -math.inf),)
    falling = xp.take_along_axis(x, order, axis=2)
    odds = _odds(xp, falling)
    stays = xp.cumsum(odds, axis=2) - odds < top.mass * odds.sum(axis=2, keepdims=True)
    least = xp.where(stays, falling, math.inf).min(axis=2, keepdims=True)
    return (xp.where((x < least) & ~has_nan, -math.inf, x),)


def _pick(xp: Namespace, inputs: Draws[Array], temperature: float) -> Results:
    """As in MLX, a NaN counts as larger than any number."""
    likeliest = xp.argmax(inputs.x, axis=2).astype(xp.uint32)
    if inputs.uniform is None:
        return (likeliest,)
    summed = xp.cumsum(_odds(xp, inputs.x, temperature), axis=2)
    passed = summed <= inputs.uniform[..., None] * summed[..., -1:]
    return (xp.where(xp.isnan(summed[..., -1]), likeliest, passed.sum(axis=2).astype(xp.uint32)),)


def _keep_top_reference(inputs: Logits[HostArray], top: Top) -> list[HostArray]:
    x, earlier = inputs.x, np.tri(inputs.x.shape[2], k=-1, dtype=bool)
    ahead = (x[..., None, :] > x[..., None]) | ((x[..., None, :] == x[..., None]) & earlier)
    return [np.where(ahead.sum(axis=3) < top.number, np.exp(x), 0.0)]


def _pick_reference(inputs: Draws[HostArray], temperature: float) -> list[HostArray]:
    odds = np.exp(inputs.x / temperature)
    summed = np.cumsum(odds / odds.sum(axis=2, keepdims=True), axis=2)
    return [np.argmax(summed > np.array(inputs.uniform)[..., None], axis=2)]


def _typical(xp: Namespace, zeros: Logits[Array]) -> Logits[Array]:
    """Zeros would all be tied."""
    noise = 3 * np.random.default_rng(0).standard_normal(zeros.x.shape[-1], np.float32)
    return Logits((zeros.x + xp.array(noise - np.logaddexp.reduce(noise))).astype(zeros.x.dtype))


KEEP_TOP = Op[Logits[Array], Logits[Spec], Top](
    name="keep_top",
    record=Logits,
    check=check,
    results=lambda specs, top: [spec_of(specs.x)],
    definition=_keep_top,
    typical=_typical,
    no_gradient=lambda specs, top: "Sampling cannot be differentiated.",
    falls_back=True,
    examples=Examples(
        describe=lambda B, T, dtype, V: (Logits(Spec((B, T, V), dtype)), Top(number=20)),
        reference=_keep_top_reference,
        decode=lambda xp, results, top: [xp.exp(results[0].astype(xp.float32))],
        real_sizes=_REAL_SIZES,
        small_sizes=[{"V": 200}],
    ),
)

PICK = Op[Draws[Array], Draws[Spec], float](
    name="pick",
    record=Draws,
    check=check,
    results=lambda specs, temperature: [Spec(specs.x.shape[:2], "uint32")],
    definition=_pick,
    no_gradient=lambda specs, temperature: "Sampling cannot be differentiated.",
    falls_back=True,
    examples=Examples(
        describe=lambda B, T, dtype, V: (Draws(Spec((B, T, V), dtype), float32(B, T)), 0.7),
        condition=lambda noise, temperature, random: noise._replace(
            uniform=random.random(noise.x.shape[:2])
        ),
        reference=_pick_reference,
        real_sizes=_REAL_SIZES,
        small_sizes=[{"V": 200}],
    ),
)
