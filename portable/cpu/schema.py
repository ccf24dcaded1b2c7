"""The arguments of a C++ kernel, described once. The compiler checks this against the struct."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

TENSOR = struct.Struct("Q5q")  # an `mk::Tensor`: an address, a dtype, and four strides in bytes
DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2, "bool": 3}
DTYPES |= dict.fromkeys(("int32", "uint32", "uint8"), 3)

_CODES = {"mk::Tensor": f"{TENSOR.size}x", "int64_t": "q", "double": "d"}


class Field(NamedTuple):
    name: str
    type: Literal["mk::Tensor", "int64_t", "double"]


def tensors(names: str) -> list[Field]:
    return [Field(name, "mk::Tensor") for name in names.split()]


def integers(names: str) -> list[Field]:
    return [Field(name, "int64_t") for name in names.split()]


def reals(names: str) -> list[Field]:
    return [Field(name, "double") for name in names.split()]


class Schema:
    """A C++ file, and the fields of the struct that its kernel takes, in their order."""

    def __init__(
        self,
        name: str,
        source: Path,
        fields: Sequence[Field],
        macros: Sequence[str] = (),
        linked: Sequence[Path] = (),
    ) -> None:
        self.name, self.source, self.fields = name, source, tuple(fields)
        self.macros = macros  # each is "NAME=value", for a file that is built in several forms
        self.linked = linked  # further files, whose objects other kernels may share
        self._layout = struct.Struct("".join(_CODES[field.type] for field in fields))
        self._scalars = [field.name for field in fields if field.type != "mk::Tensor"]
        self.offsets: dict[str, int] = {}  # in bytes
        size = 0
        for field in fields:
            self.offsets[field.name] = size
            size += struct.calcsize(_CODES[field.type])

    @property
    def flags(self) -> list[str]:
        """The macros by which entry.h asserts each field and the size."""
        each = (f"MK_FIELD({type_},{name},{self.offsets[name]})" for name, type_ in self.fields)
        layout = f"MK_SCHEMA={' '.join(each)}", f"MK_SCHEMA_BYTES={self._layout.size}"
        return [f"-D{macro}" for macro in layout]

    def pack(self, scalars: Mapping[str, float]) -> bytes:
        """The struct with these scalars, and with every tensor absent."""
        if len(scalars) != len(self._scalars):
            raise TypeError(f"{self.name} takes {self._scalars}, not {list(scalars)}")
        return self._layout.pack(*map(scalars.__getitem__, self._scalars))
