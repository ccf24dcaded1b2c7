"""`mk.Rope`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlxkernels.core.arrays import HostArray, kind_of
from mlxkernels.core.checks import Checker

_CHECK = Checker("Rope")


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
        table *= (((fractions + rope.xpos_gamma) / (1 + rope.xpos_gamma)) ** power)[:, :, None]
    return table.astype(np.float32)
