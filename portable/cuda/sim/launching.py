"""Runs a CUDA launch in the simulator, at once, and raises `SimulatorError` at the first fault."""

from collections.abc import Sequence

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Spec, convert, to_numpy
from mlxkernels.metal.sim.execute import Buffer, execute_both_ways, unwritten
from mlxkernels.portable.cuda.gpu import Invoke
from mlxkernels.portable.cuda.sim.program import Simulated
from mlxkernels.portable.cuda.source import CudaLaunch, Program


def simulate(
    program: Program,
    inputs: Sequence[HostArray],
    outputs: Sequence[Spec],
    grid: Sequence[int],
    threads: Sequence[int],
) -> list[HostArray]:
    """The grid counts threads, and is rounded up to blocks."""
    buffers = [
        Buffer(name, np.ascontiguousarray(x), False, True)
        for name, x in zip(program.inputs, inputs, strict=True)
    ]
    buffers += [
        Buffer(name, unwritten(spec), True, True)
        for name, spec in zip(program.outputs, outputs, strict=True)
    ]
    whole_blocks = [-(-size // unit) * unit for size, unit in zip(grid, threads, strict=True)]
    return execute_both_ways(Simulated(program), buffers, whole_blocks, threads)


def open_launch(launch: CudaLaunch) -> Invoke:
    constants = {name: np.array(values, np.int32) for name, values in launch.constants.items()}

    def invoke(arrays: dict[str, Array]) -> list[Array]:
        inputs = list(map(to_numpy, launch.in_order(arrays | constants)))
        found = simulate(launch.program, inputs, launch.outputs, launch.grid, launch.threads)
        return [convert(x, "mlx") for x in found]

    return invoke
