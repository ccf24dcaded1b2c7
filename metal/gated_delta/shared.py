"""The buffers and limits that the forward and backward kernels have in common."""

from typing import Any

import mlx.core as mx

from mlxkernels._arrays import Array, Spec
from mlxkernels._math.gated_delta import Inputs, Options
from mlxkernels.metal.kernel import Compiler, launch, or_placeholder

MIN_CHUNKED_TOKENS = 32

_MAX_HEAD_SIZE = 256
_MAX_COUNT = 2**31 - 128  # tokens, rows and simdgroups are counted in an int; offsets are 64-bit


def refusal(variant: str, inputs: Inputs) -> str | None:
    """Why this kernel cannot take these inputs, or None."""
    _, T, _, _, Dk, Dv = inputs.sizes
    if Dk > _MAX_HEAD_SIZE:
        return f"the Metal kernels take Dk up to {_MAX_HEAD_SIZE}, not {Dk}"
    if max(T, spans(inputs, 8), Dv) > _MAX_COUNT:
        return f"the Metal kernels take T, Dv and Hv * (B * T / 8 + sequences) up to {_MAX_COUNT}"
    if variant != "sequential" and (Dk % 16 or Dv % 16):
        return f"the {variant} kernel needs Dk and Dv to be multiples of 16, not {Dk} and {Dv}"
    return None


def mean_length(inputs: Inputs) -> int:
    B, T = inputs.sizes[:2]
    return B * T // max(inputs.sequences, 1)


def spans(inputs: Inputs, length: int) -> int:
    """How many values `span_index` in common.h can take."""
    B, T, _, Hv, _, _ = inputs.sizes
    return (B * T // length + inputs.sequences) * Hv


def row_packing(Dk: int) -> int:
    """The lanes that share a value row in the sequential kernels."""
    return 4 if Dk <= 128 else 8


def located(inputs: Inputs, options: Options) -> dict[str, Any]:
    """The inputs of every kernel: q, k, v, and what common.h needs to find a head."""
    given = options.log_decay, *(x is not None for x in (inputs.state, inputs.mask, inputs.offsets))
    return {
        "q": inputs.q,
        "k": inputs.k,
        "v": inputs.v,
        "mask": or_placeholder(inputs.mask, mx.bool_),
        "offsets": or_placeholder(inputs.offsets, mx.int32),
        "flags": sum(flag << bit for bit, flag in enumerate(given)),
    }


def gates(inputs: Inputs, options: Options) -> dict[str, Any]:
    return {"gamma": inputs.gamma, "beta": inputs.beta, "scale": options.scale}


def key_template(inputs: Inputs) -> dict[str, Any]:
    return {"Dk": inputs.k.shape[3], "PerKey": inputs.per_key}


def prepare(
    compiler: Compiler, inputs: Inputs, options: Options, C: int, backward: bool = False
) -> Array:
    """The records of chunked.h."""
    width, count = inputs.k.shape[3] if inputs.per_key else 1, spans(inputs, C)
    (records,) = launch(
        compiler,
        "gated_delta/prepare",
        located(inputs, options) | gates(inputs, options) | {"sequences": inputs.sequences},
        {"records": Spec((count, C * ((2 + backward) * C + 3 + 2 * width)), "float32")},
        {"C": C, "L2Norm": options.qk_l2norm, "Backward": backward, **key_template(inputs)},
        (count, 1),
    )
    return records
