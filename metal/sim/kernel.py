"""The simulator's counterpart of `mx.fast.metal_kernel`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxkernels.core.arrays import Array, HostArray, convert, spec_of, to_numpy
from mlxkernels.metal.sim.execute import (
    Buffer,
    SimulatorError,
    collecting,
    execute_both_ways,
    unwritten,
)
from mlxkernels.metal.sim.program import Program, generate

_MAX_BUFFERS = 31
_MAX_THREADS = 1024

# Bound now, so that the simulator can itself be put in its place.
_mlx_kernel = mx.fast.metal_kernel


class Launch(NamedTuple):
    program: Program
    grid: tuple[int, ...]  # in threads
    threadgroup: tuple[int, ...]


_launches: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)


def dry_run() -> contextlib.AbstractContextManager[list[Launch]]:
    """Collects every launch inside the block, and simulates none. Their outputs are zeros."""
    return collecting(_launches)


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    *,
    lockstep: bool = False,
) -> Callable[..., list[Array]]:
    """A kernel that runs on the CPU, at once, and raises `SimulatorError` at the first fault.

    With `lockstep`, lanes of one simdgroup may share threadgroup memory across any collective.
    Metal asks for a barrier there, but some published kernels have none.
    """
    if not (header + source).isascii():
        raise SimulatorError(f"[metal-sim] {name}: the source is not ASCII.")
    traced: Any = _mlx_kernel(name, input_names, output_names, source, header)

    def launch(
        *,
        inputs: Sequence[Any],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[Any],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: Sequence[tuple[str, Any]] | None = None,
        init_value: float | None = None,
    ) -> list[Array]:
        arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        settings: dict[str, Any] = {"grid": grid, "threadgroup": threadgroup, "template": template}
        settings |= {"output_shapes": output_shapes, "output_dtypes": output_dtypes}
        program = generate(lambda arrays: traced(inputs=arrays, **settings), arrays)
        _check_limits(program, grid, threadgroup)
        if (launches := _launches.get()) is not None:
            launches.append(Launch(program, tuple(grid), tuple(threadgroup)))
            return list(map(mx.zeros, output_shapes, output_dtypes))
        group = list(map(min, threadgroup, grid))
        given = _input_buffers(
            program, dict(zip(input_names, arrays, strict=True)), ensure_row_contiguous
        )

        outputs = [
            Buffer(name, _new_output(shape, dtype, init_value), True, True)
            for name, shape, dtype in zip(output_names, output_shapes, output_dtypes, strict=True)
        ]
        found = execute_both_ways(program, [*given, *outputs], grid, group, lockstep)
        return [convert(x, "mlx") for x in found]

    return launch


def _check_limits(program: Program, grid: Sequence[int], threadgroup: Sequence[int]) -> None:
    buffers = sum(parameter.buffer is not None for parameter in program.parameters)
    if buffers > _MAX_BUFFERS:
        problem = f"{buffers} buffers, over the limit of {_MAX_BUFFERS}"
    elif math.prod(threadgroup) > _MAX_THREADS:
        problem = f"{math.prod(threadgroup)} threads a group, over the limit of {_MAX_THREADS}"
    elif min(*grid, *threadgroup) < 1:
        problem = f"the grid {tuple(grid)} or the threadgroup {tuple(threadgroup)} is empty"
    else:
        return
    raise SimulatorError(f"{program.title}: {problem}.")


def _input_buffers(program: Program, inputs: dict[str, Array], by_rows: bool) -> list[Buffer]:
    """The inputs, each followed by whichever of its shape, strides and rank the kernel names."""
    available: dict[str, HostArray] = {}
    for name, x in inputs.items():
        data = np.array(to_numpy(x), order="C" if by_rows else "K")
        available[f"{name}_shape"] = np.array(data.shape, np.int32)
        available[f"{name}_strides"] = np.array(data.strides, np.int64) // data.itemsize
        available[f"{name}_ndim"] = np.array(data.ndim, np.int32)
        available[name] = data
    return [
        Buffer(name, available[name], False, name in inputs and inputs[name].ndim > 0)
        for type_, name, _ in program.parameters
        if type_.startswith("const ")
    ]


def _new_output(shape: Sequence[int], dtype: Any, value: float | None) -> HostArray:
    filled = mx.full(shape, value or 0, dtype)
    return unwritten(spec_of(filled)) if value is None else np.array(to_numpy(filled), order="C")
