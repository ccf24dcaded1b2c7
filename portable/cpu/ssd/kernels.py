"""Divides SSD among the tasks of its C++ kernels."""

from pathlib import Path

from mlxkernels.core import environment
from mlxkernels.ops.common.mamba import Signature
from mlxkernels.ops.ssd.declaration import OP
from mlxkernels.portable.cpu.mamba import arguments

_STATES = 3 * 2**14  # the most in a forward task, so that they stay in a second cache
_BACKWARD_HEADS = 4  # fixed, so that dB and dC do not depend on the number of threads


def _forward_heads(signature: Signature) -> int:
    """The heads of a task share C B^T, so it takes as many as leave no thread idle."""
    specs = signature.specs
    (H, P), N = specs.x.shape[2:], specs.B.shape[3]
    return max(min(_STATES // (P * N), specs.sequences * H // environment.threads()), 1)


KERNELS = arguments.kernels(OP, Path(__file__).parent, _forward_heads, lambda _: _BACKWARD_HEADS)
