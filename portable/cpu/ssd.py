"""Divides SSD among the tasks of its C++."""

from collections.abc import Sequence

from mlxkernels import _settings
from mlxkernels._arrays import Array, Kind
from mlxkernels._math.inputs import sequences
from mlxkernels._math.mamba import Inputs, Options
from mlxkernels.portable.cpu import mamba

_STATES = 3 * 2**14  # the most in a forward task, so that they stay in a second cache
_BACKWARD_HEADS = 4  # fixed, so that dB and dC do not depend on the number of threads


def run(
    kind: Kind, inputs: Inputs, options: Options, cotangents: Sequence[Array], traced: bool
) -> tuple[Array, ...]:
    """The heads of a forward task share C B^T, so it takes as many as leave no thread idle."""
    (H, P), N = inputs.x.shape[2:], inputs.B.shape[3]
    heads = max(min(_STATES // (P * N), sequences(inputs) * H // _settings.threads()), 1)
    slab = _BACKWARD_HEADS if cotangents else heads
    return mamba.run("ssd", slab, kind, inputs, options, cotangents, traced)
