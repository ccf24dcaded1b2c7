"""The buffers and counts that sequence.h works with."""

from typing import Any

import mlx.core as mx

from mlxkernels._math.inputs import Inputs, sequences
from mlxkernels.metal.kernel import or_placeholder

MAX_COUNT = 2**31 - 128  # tokens, rows and simdgroups are counted in an int; offsets are 64-bit


def located(inputs: Inputs, *own_flags: bool) -> dict[str, Any]:
    given = *(x is not None for x in (inputs.state, inputs.mask, inputs.offsets)), *own_flags
    return {
        "mask": or_placeholder(inputs.mask, mx.bool_),
        "offsets": or_placeholder(inputs.offsets, mx.int32),
        "sequences": sequences(inputs),
        "flags": sum(flag << bit for bit, flag in enumerate(given)),
    }


def slots(inputs: Inputs, length: int) -> int:
    """How many values `span_index` can take for one head."""
    B, T = inputs[0].shape[:2]
    return B * T // length + sequences(inputs)
