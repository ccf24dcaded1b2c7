"""Binds a launch plan to a binding, through which a CUDA kernel is launched."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from mlxkernels.core.arrays import Array, spec_of
from mlxkernels.core.kernel import AnySignature
from mlxkernels.core.op import Results
from mlxkernels.metal.gpu import Launcher
from mlxkernels.metal.launch import Field, Launch, Passed
from mlxkernels.portable.cuda.source import CudaLaunch, translate

# Takes the arrays of a launch by name, without its constants, and gives the outputs.
Invoke: TypeAlias = Callable[[dict[str, Array]], list[Array]]


class CudaGpu(NamedTuple):
    """An NVIDIA GPU, or the simulator of one."""

    open: Callable[[AnySignature, CudaLaunch], Invoke]

    def has_nax(self) -> bool:
        return False

    def bind(self, signature: AnySignature, launch: Launch) -> Launcher:
        """The text is written at the first call, which shows the dtypes of the passed buffers."""
        fields = list(signature.op.inputs)
        places = {
            name: fields.index(buffer.name) if isinstance(buffer, Field) else None
            for name, buffer in launch.buffers.items()
            if isinstance(buffer, Field | Passed)
        }
        opened: dict[tuple[object, ...], Invoke] = {}

        def run(inputs: Sequence[Any], cotangents: Results = (), /, **passed: Any) -> list[Array]:
            arrays = {
                name: passed[name] if at is None else inputs[at] for name, at in places.items()
            }
            dtypes = tuple([x.dtype for x in arrays.values()])
            if dtypes not in opened:
                specs = {name: spec_of(x) for name, x in arrays.items()}
                opened[dtypes] = self.open(signature, translate(launch, specs))
            return opened[dtypes](arrays)

        return run
