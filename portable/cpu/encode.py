"""Calls the C++ that rotates and quantizes new keys and values."""

from collections.abc import Sequence

from mlxkernels import _settings
from mlxkernels._arrays import Array, Kind
from mlxkernels._math.encode import Inputs, Options
from mlxkernels.portable.cpu import native


def run(
    kind: Kind, inputs: Inputs, options: Options, cotangents: Sequence[Array], traced: bool
) -> tuple[Array, ...]:
    pairs = 0 if inputs.turns is None else inputs.turns.shape[3]
    scalars = (
        *inputs.k.shape,
        *options.form,
        options.group,
        pairs,
        options.interleaved,
        _settings.threads(),
    )
    return native.invoke("encode", kind, inputs, options.results(inputs.k.shape), scalars, traced)
