"""Reads a kernel's source, and turns what it has of Metal's dialect into CUDA."""

import functools
import re
from pathlib import Path

from mlxkernels.metal import launch

FOLDER = Path(__file__).parent
_OWN_HEADERS = {"tile_products.h": FOLDER / "tile_products.h"}

# Each pattern and its replacement, in this order. None adds or removes a line.
_REWRITES = [
    (r"\bthreadgroup (\w+ \w+\[[^;]*;)", r"__shared__ \1"),
    (r"__shared__", "__shared__ __align__(16)"),
    (r"\b(device|constant|thread|threadgroup) ", ""),
    (r"clang loop unroll\(full\)", "unroll"),
    (r"clang loop unroll\(disable\)", "unroll 1"),
    (r"\binline __attribute__\(\(always_inline\)\)", "__device__ __forceinline__"),
    (r"\binline\b", "__device__ inline"),
    (r"(?m)^(constexpr \w+ \w+\()", r"__device__ \1"),
]


def prelude() -> str:
    return launch.without_comments((FOLDER / "prelude.h").read_text("ascii"))


@functools.cache
def source_of(file: str) -> tuple[str, str]:
    """A kernel's helper functions after the prelude, and its body. The file is ours or Metal's."""
    own = FOLDER / f"{file}.cu"
    path = own if own.exists() else launch.FOLDER / f"{file}.metal"
    helpers, body = map(_as_cuda, launch.read_kernel(path, _OWN_HEADERS))
    return prelude() + helpers, body


def _as_cuda(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text
