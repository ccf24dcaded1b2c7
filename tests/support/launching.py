"""Launches one row of a GPU's table, whatever the automatic choice would be."""

import dataclasses

import mlx.core as mx

from mlxkernels.runtime import plans
from mlxkernels.runtime.validation import validate

RUN_PART = plans.part_runner("metal-sim")


def launch_if_supported(row, call, run_part=RUN_PART):
    signature, prepare = validate(call)
    signature = dataclasses.replace(signature, direction=row.direction, run_part=run_part)
    if row.supports(signature) is None:
        results = [mx.zeros(x.shape, getattr(mx, x.dtype)) for x in signature.results]
        inputs = prepare(call.inputs) if prepare else call.inputs
        row.bind(signature)(inputs, results if row.direction == "backward" else ())
