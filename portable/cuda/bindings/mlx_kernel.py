"""Launches a kernel through `mx.fast.cuda_kernel`: lazily, as a node of MLX's graph."""

from typing import Any

import mlx.core as mx

from mlxkernels.core.arrays import Array, dtype_in
from mlxkernels.portable.cuda.gpu import Invoke
from mlxkernels.portable.cuda.source import CudaLaunch


def build_or_error() -> str | None:
    """MLX brings its own NVRTC, so nothing else is needed."""
    return None


def architecture() -> int:
    """0 for a device that does not tell, which then gets no kernel."""
    info = mx.device_info()
    major, minor = (int(info.get(f"compute_capability_{part}", 0)) for part in ("major", "minor"))
    return 10 * major + minor


def open_launch(launch: CudaLaunch) -> Invoke:
    program = launch.program
    constants = {name: mx.array(values, mx.int32) for name, values in launch.constants.items()}
    kernel: Any = mx.fast.cuda_kernel(
        name=program.name,
        input_names=program.inputs,
        output_names=program.outputs,
        source=program.call,
        header=program.text,
    )
    settings = {
        "output_shapes": [spec.shape for spec in launch.outputs],
        "output_dtypes": [dtype_in(mx, spec.dtype) for spec in launch.outputs],
        "grid": launch.grid,
        "threadgroup": launch.threads,
    }

    def invoke(arrays: dict[str, Array]) -> list[Array]:
        return kernel(inputs=launch.in_order(arrays | constants), **settings)

    return invoke
