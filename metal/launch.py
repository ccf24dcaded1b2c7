"""A launch plan: one kernel's source, template, grid and buffers. It names no array library."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from mlxkernels.core.arrays import Spec, float32

FOLDER = Path(__file__).parent
SIMD_WIDTH = 32
MAX_COUNT = 2**31 - 128  # tokens, rows and simdgroups are counted in an int; offsets are 64-bit

_BODY_MARK = "// ---- Kernel body. MLX writes the signature. ----\n"
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_FOR_READERS = re.compile(r" *//.*|^ +", re.MULTILINE)


class Field(NamedTuple):
    """A buffer that holds one of the op's inputs."""

    name: str


class Absent(NamedTuple):
    """A buffer for an input that was left out. The kernel learns from a flag not to read it."""

    dtype: str


class Passed(NamedTuple):
    """A buffer that is handed over by name at each call, such as an earlier kernel's output."""


class Integers(NamedTuple):
    """A buffer of int32 whose values are known when the launch is planned."""

    values: Sequence[int]


Buffer: TypeAlias = Field | Absent | Passed | Integers | int | float
Template: TypeAlias = dict[str, int | bool | str]  # a string names a dtype


class Launch(NamedTuple):
    file: str  # without ".metal", relative to this folder
    buffers: Mapping[str, Buffer]
    outputs: Mapping[str, Spec]
    template: Template
    simdgroups: Sequence[int]  # the grid's y and z. Its x is the lane
    strided: bool = False  # it reads inputs where they lie. Otherwise they are made contiguous
    # The simdgroups of a threadgroup, along y. Four are few enough for any use of registers.
    group: int = 4
    # Further names for some buffers, by which one source serves inputs that are joined or apart.
    aliases: Mapping[str, str] = {}


def fields(names: str) -> dict[str, Buffer]:
    return {name: Field(name) for name in names.split()}


def passed(names: str) -> dict[str, Buffer]:
    return dict.fromkeys(names.split(), Passed())


def optional(specs: object, **dtypes: str) -> dict[str, Buffer]:
    """Inputs that may be left out, each with the dtype that stands in for it."""
    return {
        name: Absent(dtype) if getattr(specs, name) is None else Field(name)
        for name, dtype in dtypes.items()
    }


def floats(**shapes: Sequence[int]) -> dict[str, Spec]:
    return {name: float32(*shape) for name, shape in shapes.items()}


@functools.cache
def source_of(file: str) -> tuple[str, str]:
    """A kernel's helper functions, and its body.

    MLX copies the source at every launch, so comments and indentation are left out.
    """
    header, body = expand(FOLDER / f"{file}.metal", set()).split(_BODY_MARK)
    return _FOR_READERS.sub("", header), _FOR_READERS.sub("", body)


def expand(path: Path, seen: set[Path]) -> str:
    """A file with its local includes written in, once each. MLX has no include path."""
    if path.resolve() in seen:
        return ""
    seen.add(path.resolve())
    return _INCLUDE.sub(lambda found: expand(path.parent / found[1], seen), path.read_text("ascii"))
