"""Divides SSD among the tasks of its C++ kernels."""

from pathlib import Path

from mlxkernels.core import environment
from mlxkernels.core.arrays import Array
from mlxkernels.core.kernel import Run
from mlxkernels.ops.common.mamba import Inputs, Signature
from mlxkernels.ops.ssd.declaration import OP
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.mamba import arguments
from mlxkernels.portable.cpu.native import Native

_STATES = 3 * 2**14  # the most in a forward task, so that they stay in a second cache
_BACKWARD_HEADS = 4  # fixed, so that dB and dC do not depend on the number of threads

FORWARD, BACKWARD = arguments.schemas("ssd", Path(__file__).parent)


def _forward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    """The heads of a task share C B^T, so it takes as many as leave no thread idle."""
    specs = signature.specs
    (H, P), N = specs.x.shape[2:], specs.B.shape[3]
    heads = max(min(_STATES // (P * N), specs.sequences * H // environment.threads()), 1)
    return arguments.bind_forward(binding, FORWARD, signature, heads)


def _backward(binding: Binding, signature: Signature) -> Run[Inputs[Array]]:
    return arguments.bind_backward(binding, BACKWARD, signature, _BACKWARD_HEADS)


KERNELS = [
    Native(op=OP, schemas=[FORWARD], bind=_forward),
    Native(op=OP, direction="backward", schemas=[BACKWARD], bind=_backward),
]
