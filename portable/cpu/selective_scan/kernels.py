"""Divides the selective scan among the tasks of its C++ kernels."""

from pathlib import Path

from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import Run
from mlxkernels.ops.common.mamba import Inputs, Signature
from mlxkernels.ops.selective_scan.declaration import OP
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.mamba import arguments
from mlxkernels.portable.cpu.native import Native

_STATES = 2048  # in a task: with A, they fill half of a first cache

FORWARD, BACKWARD = arguments.schemas("selective_scan", Path(__file__).parent)


def _supports(signature: Signature) -> str | None:
    return "the C++ kernels take no complex A" if signature.options.is_complex else None


def _channels_in_a_task(signature: Signature) -> int:
    return min(max(_STATES // signature.specs.A.shape[1] // 32, 1), 4) * 32


def _forward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    return arguments.bind_forward(binding, FORWARD, signature, _channels_in_a_task(signature))


def _backward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    return arguments.bind_backward(binding, BACKWARD, signature, _channels_in_a_task(signature))


KERNELS = [
    Native(op=OP, schemas=[FORWARD], bind=_forward, supports=_supports),
    Native(op=OP, direction="backward", schemas=[BACKWARD], bind=_backward, supports=_supports),
]
