"""Argument checks that the ops share. They read shapes and dtypes, never values."""

import math
import numbers
from collections.abc import Sequence

import numpy as np

from mlxkernels._arrays import TITLES, Array, Kind, Spec, kind_of

ACTIVATIONS = ("float32", "float16", "bfloat16")
FLOATS = (*ACTIVATIONS, "float64")


class Checker:
    """Checks the arguments of one op, and names it in every error."""

    def __init__(self, op: str) -> None:
        self.op = op

    def value_error(self, message: str) -> ValueError:
        return ValueError(f"[{self.op}] {message}")

    def type_error(self, message: str) -> TypeError:
        return TypeError(f"[{self.op}] {message}")

    def kind(self, required: dict[str, Array], optional: dict[str, Array | None]) -> Kind:
        """The library that all these arrays belong to."""
        given = required | {name: x for name, x in optional.items() if x is not None}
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

    def dtype(self, name: str, x: Spec, allowed: Sequence[str]) -> str:
        dtype = x.dtype
        if dtype not in allowed:
            raise self.type_error(f"{name} has dtype {dtype}; expected {' or '.join(allowed)}.")
        return dtype

    def shape(self, name: str, x: Spec, sizes: dict[str, int], *layouts: str) -> None:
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

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise self.type_error(f"{name} is a {type(value).__name__}; expected True or False.")
        return bool(value)

    def number(self, name: str, value: object) -> float:
        if not isinstance(value, numbers.Real):
            raise self.type_error(f"{name} is a {type(value).__name__}; expected a Python number.")
        if not math.isfinite(value):
            raise self.value_error(f"{name} is {value}; expected a finite number.")
        return float(value)
