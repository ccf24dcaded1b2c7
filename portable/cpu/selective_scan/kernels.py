"""Divides the selective scan among the tasks of its C++ kernels."""

from pathlib import Path

from mlxkernels.ops.common.mamba import Signature
from mlxkernels.ops.selective_scan.declaration import OP
from mlxkernels.portable.cpu.mamba import arguments

_STATES = 2048  # in a task: with A, they fill half of a first cache
_BACKWARD_TASKS = 32
_FEWEST_CHANNELS = 64  # with fewer, reading B and C and summing their gradients take over


def _supports(signature: Signature) -> str | None:
    return "the C++ kernels take no complex A" if signature.options.is_complex else None


def _slab(signature: Signature) -> int:
    """The channels in a task."""
    return min(max(_STATES // signature.specs.A.shape[1] // 32, 1), 4) * 32


def _backward_slab(signature: Signature) -> int:
    """Narrower, where that gives more threads a task.

    The number of threads has no say, so that dB and dC do not depend on it.
    """
    specs = signature.specs
    even = specs.sequences * specs.x.shape[2] // _BACKWARD_TASKS // 32 * 32
    return min(_slab(signature), max(even, _FEWEST_CHANNELS))


KERNELS = arguments.kernels(OP, Path(__file__).parent, _slab, _backward_slab, _supports)
