"""A launch plan: one kernel's source, template, grid and buffers. It names no array library."""

import ctypes
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from mlxkernels.core.arrays import Spec, float32

FOLDER = Path(__file__).parent
SIMD_WIDTH = 32
NUMBERS = "mk_numbers"  # the buffer that holds a kernel's numbers
MAX_COUNT = 2**31 - 128  # tokens, rows and simdgroups are counted in an int; offsets are 64-bit

_BODY_MARK = re.compile(r"^// ---- Kernel body\..*\n", re.MULTILINE)
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_FOR_READERS = re.compile(r" *//.*|^ +", re.MULTILINE)

# MLX gives an input with fewer elements another address space, and so compiles another kernel.
LEAST_DEVICE_SIZE = 8


class Field(NamedTuple):
    """A buffer that holds one of the op's inputs."""

    name: str


class Passed(NamedTuple):
    """A buffer that is handed over by name at each call, such as an earlier kernel's output."""


class Constant(NamedTuple):
    """A buffer whose values are known when the launch is planned."""

    values: tuple[int, ...]
    dtype: str = "int32"


Buffer: TypeAlias = Field | Passed | Constant | int | float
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


def padded(values: Sequence[int] = (), dtype: str = "int32") -> Constant:
    """Zeros follow the values, so that one compiled kernel serves any number of them.

    Without values it stands for an input that was left out, which the kernel does not read.
    """
    return Constant((*values, *[0] * LEAST_DEVICE_SIZE), dtype)


def optional(specs: object, **dtypes: str) -> dict[str, Buffer]:
    """Inputs that may be left out, each with the dtype that stands in for it."""
    return {
        name: padded(dtype=dtype) if getattr(specs, name) is None else Field(name)
        for name, dtype in dtypes.items()
    }


def floats(**shapes: Sequence[int]) -> dict[str, Spec]:
    return {name: float32(*shape) for name, shape in shapes.items()}


class Numbers(list[int]):
    """Every buffer costs host time at each launch, so a kernel's numbers travel in one."""

    def word(self, value: int) -> str:
        """Adds a number, and gives the code that reads it."""
        self.append(value)
        return f"{NUMBERS}[{len(self) - 1}]"

    def declare(self, launch: Launch, as_float: str) -> Iterator[str]:
        """Adds a plan's numbers, and gives the statements that name them and its aliases.

        `as_float` is the language's function that reads the bits of an int as a float.
        """
        for name, value in launch.buffers.items():
            if isinstance(value, float):
                bits = ctypes.c_int32.from_buffer(ctypes.c_float(value)).value
                yield f"const float {name} = {as_float}({self.word(bits)});"
            elif isinstance(value, int):
                yield f"const {type(value).__name__} {name} = {self.word(int(value))};"
        for name, buffer in launch.aliases.items():
            yield f"const auto {name} = {buffer};"


@functools.cache
def source_of(file: str) -> tuple[str, str]:
    """A Metal kernel's helper functions, and its body."""
    return read_kernel(FOLDER / f"{file}.metal")


def read_kernel(path: Path, replacements: Mapping[str, Path] = {}) -> tuple[str, str]:
    """The two parts of a kernel's file. `replacements` stand in for the headers of these names."""
    helpers, body = _BODY_MARK.split(expand(path, set(), replacements))
    return without_comments(helpers), without_comments(body)


def without_comments(text: str) -> str:
    """MLX copies the source at every launch, so comments and indentation are left out."""
    return _FOR_READERS.sub("", text)


def expand(path: Path, seen: set[Path], replacements: Mapping[str, Path] = {}) -> str:
    """A file with its local includes written in, once each. MLX has no include path."""
    path = replacements.get(path.name, path).resolve()
    if path in seen:
        return ""
    seen.add(path)
    return _INCLUDE.sub(
        lambda found: expand(path.parent / found[1], seen, replacements), path.read_text("ascii")
    )
