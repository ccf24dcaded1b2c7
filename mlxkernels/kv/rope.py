"""`mk.Rope`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlxkernels.core.arrays import Array, ArrayT, HostArray, Kind, Namespace, kind_of, namespace
from mlxkernels.core.checks import ACTIVATIONS, INTEGERS, Checker, nan_unless_valid
from mlxkernels.core.tracing import is_traced
from mlxkernels.ops.attention.inputs import MAX_TOKENS
from mlxkernels.ops.attention.key_ranges import as_index, sequence_of_tokens
from mlxkernels.ops.kv_quantize import declaration as kv_quantize
from mlxkernels.ops.kv_quantize.reference import rotate

_CHECK = Checker("Rope")
_WIDEST_FACTOR = 1e30  # a key and its query must both fit float32
_FLOAT16 = np.finfo(np.float16)
_HARMLESS_FACTOR = 16.0  # up to which the keys are not read to see whether they fit float16
_XPOS_ADVICE = "Put xpos_offset in the middle of the positions, or raise xpos_scale_base."


@dataclass(frozen=True, kw_only=True)
class Rope:
    """A rotary position embedding. Pair i turns by `scale * position / periods[i]`.

    Give it to a `KVCache` or to `mk.nn.Attention`, or call it on queries and keys yourself.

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
        optional = [] if self.xpos_scale_base is None else ["xpos_scale_base"]
        for name in ("base", "scale", "xpos_gamma", *optional):
            if _CHECK.number(name, getattr(self, name)) <= 0:
                raise _CHECK.value_error(f"{name} is {getattr(self, name)}; expected above 0.")
        if (given := self.periods) is not None:
            periods = np.array(given.tolist() if kind_of(given) else given, float)  # type: ignore[attr-defined]
            if periods.ndim != 1 or not (periods > 0).all():
                raise _CHECK.value_error("periods is not a sequence of positive numbers.")
            object.__setattr__(self, "periods", tuple(periods.tolist()))

    def __call__(
        self,
        x: ArrayT,
        offset: int | Sequence[int] | Array = 0,
        *,
        keys: bool = False,
        cu_seqlens: Array | None = None,
    ) -> ArrayT:
        """`x` turned as a `KVCache` turns it, in its own dtype. It can be differentiated.

        Args:
            x: `[B, T, H, D]`, an MLX, JAX or NumPy array.
            offset: The position of the first token: one integer, or one for each row or packed
                sequence. It may be traced.
            keys: `x` holds keys, which xPos divides where it multiplies queries.
            cu_seqlens: Offsets of packed sequences, with `B = 1`. Positions restart in each.

        Raises:
            TypeError, ValueError: An argument is malformed, or xPos would scale `x` past what its
                dtype holds. That is not checked for traced positions.
        """
        given = offset if kind_of(offset) not in (None, "numpy") else None
        kind = _CHECK.kind({"x": x}, {"offset": given, "cu_seqlens": cu_seqlens})
        xp, sizes = namespace(kind), dict[str, int]()
        _CHECK.shape("x", x, sizes, "B T H D")
        dtype, of_keys = _CHECK.dtype("x", x, ACTIVATIONS), _CHECK.flag("keys", keys)
        require_fit(_CHECK, self, sizes["D"])
        if cu_seqlens is not None:
            _CHECK.packing("cu_seqlens", cu_seqlens, sizes)
            (x,) = nan_unless_valid(kind, cu_seqlens, sizes["T"], [x])
            cu_seqlens = _CHECK.offsets(kind, "cu_seqlens", cu_seqlens, sizes["T"])
        positions = _positions(kind, offset, cu_seqlens, sizes)
        if not x.size:
            return x
        if isinstance(positions, np.ndarray):
            _require_factors(self, positions, dtype)
            table = xp.array(_turns_at(self, sizes["D"], positions, of_keys))
        else:
            table = _traced_turns(xp, self, sizes["D"], positions, of_keys)
        turned: ArrayT = rotate(xp, x, table, self.interleaved).astype(x.dtype)
        return turned


def require_fit(check: Checker, rope: object, D: int) -> None:
    """Refuses anything but a `Rope` that can turn a head of D channels."""
    if not isinstance(rope, Rope):
        raise check.type_error(f"rope is a {type(rope).__name__}; expected an mk.Rope.")
    if (dims := rope.dims or D) > D or dims % 2:
        raise check.value_error(f"rope turns {dims} channels; expected an even number up to {D}.")
    if rope.periods is not None and len(rope.periods) != dims // 2:
        raise check.value_error(f"rope has {len(rope.periods)} periods; expected {dims // 2}.")


def _positions(kind: Kind, offset: Any, cu_seqlens: Array | None, sizes: dict[str, int]) -> Array:
    """`[B or 1, T]`. They are a NumPy array unless they depend on a traced one."""
    has_traced_offset = kind_of(offset) == kind and is_traced(kind, [offset])
    xp = namespace(kind) if has_traced_offset or is_traced(kind, [cu_seqlens]) else np
    if kind_of(offset):
        _CHECK.dtype("offset", offset, INTEGERS)
    starts = offset.astype(xp.int32) if has_traced_offset else xp.array(_known_offsets(offset))
    if starts.ndim:
        _CHECK.shape("offset", starts, sizes, "B" if cu_seqlens is None else "sequences")
    T = sizes["T"]
    if cu_seqlens is None:
        return starts.reshape(starts.size, 1) + xp.arange(T)
    edges = xp.array(cu_seqlens)
    sequence = sequence_of_tokens(xp, edges, T)
    return (xp.arange(T) + (starts - edges[:-1])[sequence])[None]


def _known_offsets(offset: Any) -> HostArray:
    values = offset.tolist() if kind_of(offset) else offset
    for value in values if isinstance(values, Sequence) else [values]:
        _CHECK.count("an entry of offset", value, -MAX_TOKENS, MAX_TOKENS)
    return np.array(values, np.int32)


@functools.lru_cache(maxsize=2)  # every layer of a model asks for the same two
def turns(rope: Rope, D: int, starts: tuple[int, ...], T: int, of_keys: bool) -> HostArray:
    """[B, T, 2, pairs] for `kv_quantize`, for rows of T tokens that begin at these positions."""
    return _turns_at(rope, D, np.add.outer(starts, np.arange(T)), of_keys)


def _turns_at(rope: Rope, D: int, positions: HostArray, of_keys: bool) -> HostArray:
    """The angles are float64, so late positions lose nothing."""
    angles = _angles(rope, D, positions)
    table = np.stack([np.cos(angles), np.sin(angles)], axis=2)
    return np.asarray(_with_xpos(np, rope, D, table, positions, of_keys), np.float32)


def _traced_turns(xp: Namespace, rope: Rope, D: int, positions: Array, of_keys: bool) -> Array:
    """The same for int32 positions that cannot be read.

    A float32 angle is too coarse at a late position. So each byte of a position looks up the turn
    that it stands for in a table made in float64, and the four turns are applied one after another.
    """
    positions = as_index(xp, positions)
    distances = xp.abs(positions)
    cos, sin = 1.0, 0.0
    for shift in (0, 8, 16, 24):
        angles, byte = _angles(rope, D, np.arange(256) << shift), (distances >> shift) & 255
        byte_cos = xp.array(np.cos(angles).astype(np.float32))[byte]
        byte_sin = xp.array(np.sin(angles).astype(np.float32))[byte]
        cos, sin = cos * byte_cos - sin * byte_sin, sin * byte_cos + cos * byte_sin
    table = xp.stack([cos, xp.where(positions[..., None] < 0, -sin, sin)], axis=2)
    return _with_xpos(xp, rope, D, table, positions, of_keys)


def _fractions(rope: Rope, D: int) -> HostArray:
    dims = rope.dims or D
    return np.arange(0, dims, 2) / dims


def _angles(rope: Rope, D: int, positions: HostArray) -> HostArray:
    periods = rope.base ** _fractions(rope, D) if rope.periods is None else rope.periods
    return np.asarray(rope.scale * positions[..., None] / periods)


def _with_xpos(
    xp: Namespace, rope: Rope, D: int, table: Array, positions: Array, of_keys: bool
) -> Array:
    if rope.xpos_scale_base is None:
        return table
    bases = (_fractions(rope, D) + rope.xpos_gamma) / (1 + rope.xpos_gamma)
    rates = np.log(bases) / rope.xpos_scale_base * (-1 if of_keys else 1)
    logs = (positions[..., None] - rope.xpos_offset) * xp.array(rates.tolist())
    return table * xp.exp(xp.minimum(logs, math.log(_WIDEST_FACTOR)))[:, :, None]


def _log_factor(rope: Rope, position: int) -> float:
    """The logarithm of what xPos multiplies a key's first pair by, which is the widest factor."""
    assert rope.xpos_scale_base is not None
    rate = math.log((1 + rope.xpos_gamma) / rope.xpos_gamma) / rope.xpos_scale_base
    return rate * (position - rope.xpos_offset)


def _require_factors(rope: Rope, positions: HostArray, dtype: str) -> None:
    """Refuses positions at which xPos would take a query or its key out of the dtype's range."""
    if rope.xpos_scale_base is None:
        return
    widest = max(abs(_log_factor(rope, int(end))) for end in (positions.min(), positions.max()))
    limit = 1 / float(_FLOAT16.smallest_normal) if dtype == "float16" else _WIDEST_FACTOR
    if widest >= math.log(limit):
        raise _CHECK.value_error(
            f"xPos scales these positions by up to e^{widest:.1f}, which {dtype} cannot hold. "
            + _XPOS_ADVICE
        )


def require_range(
    check: Checker,
    rope: Rope,
    format: str,
    starts: Sequence[int],
    counts: Sequence[int],
    inputs: kv_quantize.Inputs[Array],
) -> None:
    """Refuses keys that xPos would grow or shrink past what the cache's format holds."""
    rows = [
        (start, start + count - 1) for start, count in zip(starts, counts, strict=True) if count
    ]
    least = _log_factor(rope, min(first for first, _ in rows))
    most = _log_factor(rope, max(last for _, last in rows))
    fits = max(-least, most) < math.log(_WIDEST_FACTOR)
    if fits and format == "float16":
        fits = least > math.log(_FLOAT16.smallest_normal)
    if fits and format == "float16" and most > math.log(_HARMLESS_FACTOR):
        xp = namespace(kind_of(inputs.k))
        sizes = xp.abs(rotate(xp, inputs.k, inputs.turns, rope.interleaved))
        is_taken = xp.array(np.arange(sizes.shape[1]) < np.array(counts)[:, None])
        fits = not ((sizes.max(axis=(2, 3)) > float(_FLOAT16.max)) & is_taken).any()
    if not fits:
        raise check.value_error(
            f"xPos scales these keys by e^{least:.1f} to e^{most:.1f}, which {format} cannot hold. "
            + _XPOS_ADVICE
        )
