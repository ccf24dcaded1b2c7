"""Divides the selective scan among the tasks of its C++ kernels."""

from pathlib import Path

from mlxkernels.ops.common.mamba import Signature
from mlxkernels.ops.selective_scan.declaration import OP
from mlxkernels.portable.cpu.mamba import arguments

_STATES = 2048  # in a task: with A, they fill half of a first cache


def _supports(signature: Signature) -> str | None:
    return "the C++ kernels take no complex A" if signature.options.is_complex else None


def _slab(signature: Signature) -> int:
    """The channels in a task."""
    return min(max(_STATES // signature.specs.A.shape[1] // 32, 1), 4) * 32


KERNELS = arguments.kernels(OP, Path(__file__).parent, _slab, _slab, _supports)
