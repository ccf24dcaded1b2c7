"""Reads a kernel's source, and turns what it has of Metal's dialect into CUDA."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from mlxkernels.metal import launch

FOLDER = Path(__file__).parent
_OWN_HEADERS = {name: FOLDER / name for name in ("runs.h", "tile_products.h")}
_SHARED_VARIABLE = re.compile(r"\bthreadgroup (\w+) (\w+)(\[[^;]*);")

# Each pattern and its replacement, in this order. None adds or removes a line.
_REWRITES = [
    (r"\b(device|constant|thread|threadgroup) ", ""),
    (r"clang loop unroll\(full\)", "unroll"),
    (r"clang loop unroll\(disable\)", "unroll 1"),
    (r"\binline __attribute__\(\(always_inline\)\)", "__device__ __forceinline__"),
    (r"\binline\b", "__device__ inline"),
    (r"(?m)^(constexpr \w+ \w+\()", r"__device__ \1"),
]


@functools.cache
def prelude() -> str:
    return launch.without_comments((FOLDER / "prelude.h").read_text("ascii"))


@functools.cache
def source_of(file: str) -> tuple[str, str]:
    """A kernel's helper functions, and its body. The file is ours or Metal's."""
    own = FOLDER / f"{file}.cu"
    path = own if own.exists() else launch.FOLDER / f"{file}.metal"
    helpers, body = launch.read_kernel(path, _OWN_HEADERS)
    indices = itertools.count()
    return _as_cuda(helpers, indices), _as_cuda(body, indices)


def _as_cuda(text: str, indices: Iterator[int]) -> str:
    """`indices` numbers the shared variables."""
    text = _SHARED_VARIABLE.sub(
        lambda m: f"auto& {m[2]} = shared_variable<{m[1]}{m[3]}, {next(indices)}>();", text
    )
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text
