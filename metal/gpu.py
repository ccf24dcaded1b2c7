"""What the rows of the GPU kernels need of a GPU. Metal, CUDA and their simulators each are one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import AnySignature
from mlxkernels.core.op import Results
from mlxkernels.metal.launch import Launch


class Launcher(Protocol):
    """Takes the op's inputs, and by name whatever the plan marks as passed.

    It ignores `cotangents`, which it takes so that a lone launch can serve as a bound kernel.
    """

    def __call__(
        self, inputs: Sequence[Any], cotangents: Results = (), /, **passed: Array | int
    ) -> list[Array]: ...


class Gpu(Protocol):
    def has_nax(self) -> bool: ...

    def bind(self, signature: AnySignature, launch: Launch) -> Launcher: ...


def bind_launch(plan: Callable[..., Launch], gpu: Gpu, signature: AnySignature) -> Launcher:
    """For a kernel that is one launch. `plan` takes the specs and the options."""
    return gpu.bind(signature, plan(signature.specs, signature.options))
