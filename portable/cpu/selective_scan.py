"""Divides the selective scan among the tasks of its C++."""

from collections.abc import Sequence

from mlxkernels._arrays import Array, Kind
from mlxkernels._math.mamba import Inputs, Options
from mlxkernels.portable.cpu import mamba

_STATES = 2048  # in a task: with A, they fill half of a first cache


def run(
    kind: Kind, inputs: Inputs, options: Options, cotangents: Sequence[Array], traced: bool
) -> tuple[Array, ...]:
    channels = min(max(_STATES // inputs.A.shape[1] // 32, 1), 4) * 32
    return mamba.run("selective_scan", channels, kind, inputs, options, cotangents, traced)
