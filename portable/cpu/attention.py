"""Calls attention's C++."""

from collections.abc import Sequence

from mlxkernels import _settings
from mlxkernels._arrays import Array, Kind
from mlxkernels._math import attention
from mlxkernels.portable.cpu import native

_TILE = 128  # kTile in attention.cpp
_TASKS = 64


def run(
    kind: Kind,
    inputs: attention.Inputs,
    options: attention.Options,
    cotangents: Sequence[Array],
    traced: bool,
) -> tuple[Array, ...]:
    sizes = attention.sizes_of(inputs, options)
    groups = 1 if inputs.k_scales is None else inputs.k_scales.shape[3]
    words = *sizes, *options.form, sizes.D // groups, options.heads_first
    splits = attention.splits_for(sizes, options, _TILE, _TASKS)
    scalars = *words, splits, _settings.threads(), options.scale, options.softcap
    operands = inputs.table, inputs.ranges, *inputs[:7]
    return native.invoke(
        "attention", kind, operands, attention.results(inputs, options), scalars, traced
    )
