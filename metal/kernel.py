"""Turns a `.metal` file into a kernel that MLX, or the simulator, can launch."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import mlx.core as mx

from mlxkernels._arrays import Array, Spec, dtype_in

# `mx.fast.metal_kernel`, or something with its interface.
Compiler: TypeAlias = Callable[..., Callable[..., list[Array]]]

_FOLDER = Path(__file__).parent
_BODY_MARK = "// ---- Kernel body. MLX writes the signature. ----\n"
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_SIMD_WIDTH = 32
_SIMDGROUPS = 4  # in a threadgroup: few enough for any register use on any Apple GPU


def expand(path: Path, seen: set[Path]) -> str:
    """A file with its local includes written in, once each. MLX has no include path."""
    if path.resolve() in seen:
        return ""
    seen.add(path.resolve())
    return _INCLUDE.sub(lambda found: expand(path.parent / found[1], seen), path.read_text("ascii"))


@functools.cache
def _build(
    compiler: Compiler, file: str, inputs: tuple[str, ...], outputs: tuple[str, ...], strided: bool
) -> Any:
    header, source = expand(_FOLDER / f"{file}.metal", set()).split(_BODY_MARK)
    return compiler(
        name="mk_" + file.replace("/", "_"),
        input_names=list(inputs),
        output_names=list(outputs),
        source=source,
        header=header,
        ensure_row_contiguous=not strided,
    )


def launch(
    compiler: Compiler,
    file: str,
    inputs: Mapping[str, Array | float],
    outputs: Mapping[str, Spec],
    template: Mapping[str, Any],
    simdgroups: Sequence[int],
    strided: bool = False,
) -> list[Array]:
    """Runs a kernel on a [y, z] grid of simdgroups. The grid's x is the lane.

    Inputs are made contiguous first, unless the kernel is `strided`.
    """
    return _build(compiler, file, tuple(inputs), tuple(outputs), strided)(
        inputs=list(inputs.values()),
        template=list(template.items()) or None,
        grid=(_SIMD_WIDTH, *simdgroups),
        threadgroup=(_SIMD_WIDTH, _SIMDGROUPS, 1),
        output_shapes=[spec.shape for spec in outputs.values()],
        output_dtypes=[dtype_in(mx, spec.dtype) for spec in outputs.values()],
    )


def floats(**shapes: Sequence[int]) -> dict[str, Spec]:
    return {name: Spec(tuple(shape), "float32") for name, shape in shapes.items()}


def or_placeholder(x: Array | None, dtype: Any) -> Array:
    """Stands in for an absent input. Eight elements keep the signature of a real one."""
    return mx.array([0] * 8, dtype) if x is None else x
