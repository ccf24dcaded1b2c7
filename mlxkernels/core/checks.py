"""Argument checks that the ops share. The only values that they read are offsets."""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlxkernels.core.arrays import (
    TITLES,
    Array,
    Kind,
    Namespace,
    Shaped,
    dtype_name,
    kind_of,
    namespace,
)
from mlxkernels.core.tracing import is_traced

ACTIVATIONS = ("float32", "float16", "bfloat16")
FLOATS = (*ACTIVATIONS, "float64")
COMPLEX = ("complex64", "complex128")
INTEGERS = ("int32", "int64", "uint32")

_MAX_PACKED_TOKENS = 2**30  # block positions are int32, and padding can double them


class Checker:
    """Checks the arguments of one op, and names it in every error."""

    def __init__(self, op: str) -> None:
        self.op = op

    def value_error(self, message: str) -> ValueError:
        return ValueError(f"[{self.op}] {message}")

    def type_error(self, message: str) -> TypeError:
        return TypeError(f"[{self.op}] {message}")

    def kind(self, required: Mapping[str, object], optional: Mapping[str, object]) -> Kind:
        """The library that all these arrays belong to."""
        given = dict(required) | {name: x for name, x in optional.items() if x is not None}
        owners: dict[Kind, str] = {}
        for name, x in given.items():
            kind = kind_of(x)
            if kind is None:
                raise self.type_error(
                    f"{name} is a {type(x).__name__}; expected an MLX, JAX or NumPy array."
                )
            owners.setdefault(kind, name)
        if len(owners) > 1:
            found = " and ".join(f"{name} is from {TITLES[kind]}" for kind, name in owners.items())
            raise self.type_error(f"{found}; expected arrays of one library.")
        return next(iter(owners))

    def dtype(self, name: str, x: Shaped, allowed: Sequence[str]) -> str:
        dtype = dtype_name(x)
        if dtype not in allowed:
            raise self.type_error(f"{name} has dtype {dtype}; expected {' or '.join(allowed)}.")
        return dtype

    def shape(self, name: str, x: Shaped, sizes: dict[str, int], *layouts: str) -> None:
        """Match `x` to a layout such as "B T Hk Dk". New letters are entered in `sizes`."""
        shape = x.shape
        for layout in layouts:
            letters = layout.split()
            if len(letters) == len(shape):
                found = dict(zip(letters, shape, strict=True))
                if all(sizes.get(letter, size) == size for letter, size in found.items()):
                    sizes.update(found)
                    return
        expected = " or ".join(
            "[" + ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in layout.split()) + "]"
            for layout in layouts
        )
        raise self.value_error(f"{name} has shape {shape}; expected {expected}.")

    def not_empty(self, name: str, x: Shaped, axis: int, least: str) -> None:
        if 0 in x.shape[axis:]:
            raise self.value_error(f"{name} has shape {x.shape}; expected at least {least}.")

    def multiple(self, has: str, count: int, of: str, unit: int) -> None:
        """`has` and `of` each hold a {} for their number."""
        if unit == 0 or count % unit:
            has, of = has.format(count), of.format(unit)
            raise self.value_error(f"{has}, which is not a multiple of {of}.")

    def packing(self, name: str, offsets: Shaped, sizes: dict[str, int]) -> None:
        """Checks the shape and dtype of offsets, and enters the number of sequences in `sizes`."""
        B, T = sizes["B"], sizes["T"]
        self.dtype(name, offsets, INTEGERS)
        if len(offsets.shape) != 1 or offsets.shape[0] < (2 if T else 1):
            raise self.value_error(
                f"{name} has shape {offsets.shape}; expected [sequences + 1], from 0 to T={T}."
            )
        if B != 1:
            raise self.value_error(f"{name} packs one row, but the batch has B={B}.")
        if T > _MAX_PACKED_TOKENS:
            raise self.value_error(f"{name} packs up to {_MAX_PACKED_TOKENS} tokens, not {T}.")
        sizes["sequences"] = offsets.shape[0] - 1

    def offsets(self, kind: Kind, name: str, offsets: Array, T: int) -> Array:
        """The offsets as int32. Traced ones cannot be read, so they are forced into range.

        The caller then passes its results through `nan_unless_valid`.
        """
        xp = namespace(kind)
        if is_traced(kind, [offsets]):
            return _forced_into_range(xp, offsets, T) if offsets.shape[0] > 1 else offsets
        values = np.asarray(offsets).astype(np.int64)
        if values[0] != 0:
            raise self.value_error(f"{name} starts at {values[0]}; expected 0.")
        for i in np.flatnonzero(np.diff(values) < 0)[:1]:
            raise self.value_error(
                f"{name} decreases from {values[i]} to {values[i + 1]} at index {i + 1}."
            )
        if values[-1] != T:
            raise self.value_error(f"{name} ends at {values[-1]}; expected T={T}.")
        return offsets.astype(xp.int32)

    def packed(self, kind: Kind, name: str, offsets: Array, sizes: dict[str, int]) -> Array:
        """Both of those checks, for a row of `sizes["T"]` tokens."""
        self.packing(name, offsets, sizes)
        return self.offsets(kind, name, offsets, sizes["T"])

    def positions(self, states_at: Any, T: int) -> tuple[int, ...]:
        if kind := kind_of(states_at):
            if is_traced(kind, [states_at]):
                raise self.type_error("states_at is traced; expected counts that are known now.")
            states_at = states_at.tolist()
        if not isinstance(states_at, Sequence):
            found = type(states_at).__name__
            raise self.type_error(f"states_at is a {found}; expected a sequence of token counts.")
        counts = tuple(self.count("an entry of states_at", t, 0, T) for t in states_at)
        for earlier, later in itertools.pairwise(counts):
            if later < earlier:
                raise self.value_error(
                    f"states_at has {later} after {earlier}; expected it sorted."
                )
        return counts

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, (bool, np.bool_)):
            raise self.type_error(f"{name} is a {type(value).__name__}; expected True or False.")
        return bool(value)

    def count(self, name: str, value: object, least: int = 0, most: float = math.inf) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise self.type_error(f"{name} is a {type(value).__name__}; expected an integer.")
        if not least <= int(value) <= most:
            span = f"at least {least}" if most == math.inf else f"{least} to {most}"
            raise self.value_error(f"{name} is {value}; expected {span}.")
        return int(value)

    def counts(self, each: str, values: Any, most: float = math.inf) -> list[int]:
        """From one integer, or a sequence or readable array of them."""
        values = values.tolist() if kind_of(values) else values
        listed = values if isinstance(values, Sequence) else [values]
        return [self.count(each, value, 0, most) for value in listed]

    def number(self, name: str, value: object) -> float:
        if not isinstance(value, (float, numbers.Real)):
            raise self.type_error(f"{name} is a {type(value).__name__}; expected a Python number.")
        if not math.isfinite(value):
            raise self.value_error(f"{name} is {value}; expected a finite number.")
        return float(value)


def nan_unless_valid(kind: Kind, offsets: Array | None, T: int, results: Sequence[Array]) -> Any:
    """Bad offsets that are traced can raise no error, so they make results and gradients NaN."""
    if offsets is None or not is_traced(kind, [offsets]):
        return tuple(results)
    xp = namespace(kind)
    is_valid = (offsets[0] == 0) & (offsets[-1] == T) & (offsets[1:] >= offsets[:-1]).all()
    factor = xp.where(is_valid, 1.0, math.nan)
    return tuple(x * factor.astype(x.dtype) for x in results)


def _forced_into_range(xp: Namespace, offsets: Array, T: int) -> Array:
    """Offsets that rise from 0 to T, as int32. Good ones are unchanged, and bad ones made safe."""
    inner = xp.clip(offsets[1:-1], 0, T).astype(xp.int32)
    joined = xp.concatenate([xp.zeros(1, xp.int32), inner, xp.full(1, T, xp.int32)])
    return xp.cummax(joined) if hasattr(xp, "cummax") else xp.maximum.accumulate(joined)
