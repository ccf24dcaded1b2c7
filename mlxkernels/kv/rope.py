"""`mk.Rope`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlxkernels.algorithms import kv_quantize
from mlxkernels.core.arrays import Array, HostArray, kind_of, namespace
from mlxkernels.core.checks import Checker

_CHECK = Checker("Rope")
_WIDEST_FACTOR = 1e30  # a key and its query must both fit float32
_FLOAT16 = np.finfo(np.float16)
_HARMLESS_FACTOR = 16.0  # up to which the keys are not read to see whether they fit float16


@dataclass(frozen=True, kw_only=True)
class Rope:
    """A rotary position embedding. Pair i turns by `scale * position / periods[i]`.

    Args:
        dims: How many of a head's first channels turn. All of them by default.
        base: Gives the default `periods`, `base ** (2 i / dims)`.
        interleaved: Pairs are adjacent channels, and not the two halves of `dims`.
        scale: Multiplies positions.
        periods: One for each pair, as `freqs` in `mx.fast.rope`, for scaled frequencies.
        xpos_scale_base: Turns on xPos, which multiplies pair i of a query by
            `((2 i / dims + xpos_gamma) / (1 + xpos_gamma)) ** ((position - xpos_offset) / this)`,
            and divides a key's by the same.
    """

    dims: int | None = None
    base: float = 10000.0
    interleaved: bool = False
    scale: float = 1.0
    periods: Sequence[float] | None = None
    xpos_scale_base: float | None = None
    xpos_gamma: float = 0.4
    xpos_offset: float = 0.0

    def __post_init__(self) -> None:
        _CHECK.flag("interleaved", self.interleaved)
        _CHECK.number("xpos_offset", self.xpos_offset)
        if self.dims is not None and _CHECK.count("dims", self.dims, least=2) % 2:
            raise _CHECK.value_error(f"dims is {self.dims}; expected an even number.")
        for name in (
            "base",
            "scale",
            "xpos_gamma",
            *["xpos_scale_base"] * (self.xpos_scale_base is not None),
        ):
            if _CHECK.number(name, getattr(self, name)) <= 0:
                raise _CHECK.value_error(f"{name} is {getattr(self, name)}; expected above 0.")
        if (given := self.periods) is not None:
            periods = np.array(given.tolist() if kind_of(given) else given, float)  # type: ignore[attr-defined]
            if periods.ndim != 1 or not (periods > 0).all():
                raise _CHECK.value_error("periods is not a sequence of positive numbers.")
            object.__setattr__(self, "periods", tuple(periods.tolist()))


@functools.lru_cache(maxsize=2)  # every layer of a model asks for the same two
def turns(rope: Rope, D: int, starts: tuple[int, ...], T: int, of_keys: bool) -> HostArray:
    """[B, T, 2, pairs] for `kv_quantize`. Angles are float64, so late positions lose nothing."""
    dims = rope.dims or D
    fractions, positions = (
        np.arange(0, dims, 2) / dims,
        np.add.outer(starts, np.arange(T))[..., None],
    )
    angles = (
        rope.scale * positions / (rope.base**fractions if rope.periods is None else rope.periods)
    )
    table = np.stack([np.cos(angles), np.sin(angles)], axis=2)
    if rope.xpos_scale_base is not None:
        power = (positions - rope.xpos_offset) / rope.xpos_scale_base * (-1 if of_keys else 1)
        logs = power * np.log((fractions + rope.xpos_gamma) / (1 + rope.xpos_gamma))
        table *= np.exp(np.minimum(logs, math.log(_WIDEST_FACTOR)))[:, :, None]
    return table.astype(np.float32)


def require_range(
    check: Checker,
    rope: Rope,
    format: str,
    starts: Sequence[int],
    counts: Sequence[int],
    inputs: kv_quantize.Inputs[Array],
) -> None:
    """Refuses keys that xPos would grow or shrink past what the cache's format holds."""
    assert rope.xpos_scale_base is not None
    rows = [
        (start, start + count - 1) for start, count in zip(starts, counts, strict=True) if count
    ]
    rate = math.log((1 + rope.xpos_gamma) / rope.xpos_gamma) / rope.xpos_scale_base
    least, most = (rate * (find(map(find, rows)) - rope.xpos_offset) for find in (min, max))
    fits = max(-least, most) < math.log(_WIDEST_FACTOR)
    if fits and format == "float16":
        fits = least > math.log(_FLOAT16.smallest_normal)
    if fits and format == "float16" and most > math.log(_HARMLESS_FACTOR):
        xp = namespace(kind_of(inputs.k))
        sizes = xp.abs(kv_quantize.rotate(xp, inputs.k, inputs.turns, rope.interleaved))
        is_taken = xp.array(np.arange(sizes.shape[1]) < np.array(counts)[:, None])
        fits = not ((sizes.max(axis=(2, 3)) > float(_FLOAT16.max)) & is_taken).any()
    if not fits:
        raise check.value_error(
            f"xPos scales these keys by e^{least:.1f} to e^{most:.1f}, which {format} cannot hold. "
            "Put xpos_offset in the middle of the positions, or raise xpos_scale_base."
        )
