"""The buffers and limits that the forward and backward kernels have in common."""

from typing import Any

from mlxkernels._arrays import Array, Spec
from mlxkernels._call import Call
from mlxkernels._math.gated_delta import Inputs, Options
from mlxkernels.metal import sequence
from mlxkernels.metal.kernel import Compiler, launch
from mlxkernels.metal.sequence import MAX_COUNT

MIN_CHUNKED_TOKENS = 32

_MAX_HEAD_SIZE = 256


def refusal(variant: str, call: Call) -> str | None:
    """Why this kernel cannot take this call, or None."""
    inputs = call.inputs
    _, T, _, _, Dk, Dv = inputs.sizes
    if Dk > _MAX_HEAD_SIZE:
        return f"the Metal kernels take Dk up to {_MAX_HEAD_SIZE}, not {Dk}"
    if max(T, spans(inputs, 8), Dv) > MAX_COUNT:
        return f"the Metal kernels take T, Dv and Hv * (B * T / 8 + sequences) up to {MAX_COUNT}"
    if variant != "sequential" and (Dk % 16 or Dv % 16):
        return f"the {variant} kernel needs Dk and Dv to be multiples of 16, not {Dk} and {Dv}"
    return None


def spans(inputs: Inputs, length: int) -> int:
    """How many values `span_index` can take."""
    return sequence.slots(inputs, length) * inputs.v.shape[2]


def row_packing(Dk: int) -> int:
    """The lanes that share a value row in the sequential kernels."""
    return 4 if Dk <= 128 else 8


def located(inputs: Inputs, options: Options) -> dict[str, Any]:
    """The inputs of every kernel: q, k, v, and what common.h needs to find a head."""
    return {"q": inputs.q, "k": inputs.k, "v": inputs.v} | sequence.located(
        inputs, options.log_decay
    )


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
        located(inputs, options) | gates(inputs, options),
        {"records": Spec((count, C * ((2 + backward) * C + 3 + 2 * width)), "float32")},
        {"C": C, "L2Norm": options.qk_l2norm, "Backward": backward, **key_template(inputs)},
        (count, 1),
    )
    return records
