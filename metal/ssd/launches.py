"""The launch plans of SSD's chunked kernels."""

from collections.abc import Sequence

from mlxkernels.core.arrays import Spec
from mlxkernels.metal import sequence
from mlxkernels.metal.launch import Field, Launch, fields, floats, optional, passed
from mlxkernels.metal.mamba import launches as mamba
from mlxkernels.ops.common.mamba import Inputs, Options

_RECORD = 152  # Record::kSize in chunked.h
_SEGMENT = 64  # kSegment in chunked.h


def prepare(specs: Inputs[Spec], options: Options, stops: Sequence[int] = ()) -> Launch:
    """Writes the records of chunked.h."""
    slots, H, N = sequence.slots(specs, 8, stops), specs.x.shape[2], specs.B.shape[3]
    buffers = mamba.located(specs, options) | mamba.time_steps(specs, options) | fields("B C")
    return Launch("ssd/prepare", buffers, floats(records=(slots, H, _RECORD)), {"N": N}, (H, slots))


def simdgroup(specs: Inputs[Spec], options: Options) -> Launch:
    (H, P), N = specs.x.shape[2:], specs.B.shape[3]
    return Launch(
        "ssd/simdgroup",
        mamba.located(specs, options) | mamba.scanned(specs) | passed("records"),
        sequence.outputs(specs),
        {"Element": specs.x.dtype, "N": N},
        (P // 8, specs.sequences * H),
    )


def _segments(specs: Inputs[Spec]) -> int:
    return sequence.slots(specs, _SEGMENT) * specs.x.shape[2]


def sweep(specs: Inputs[Spec], reverse: bool) -> Launch:
    """Runs the state forwards, or its gradient backwards, and keeps checkpoints."""
    (H, P), N = specs.x.shape[2:], specs.B.shape[3]
    buffers = sequence.located(specs) | fields("B C") | passed("records signal")
    buffers |= passed("state") if reverse else optional(specs, state="float32")
    du = specs.x.shape if reverse else (1,)
    outputs = floats(kept=(_segments(specs), P, N), du=du, last=specs.results[1].shape)
    grid = P // 8, specs.sequences * H
    return Launch("ssd/sweep", buffers, outputs, {"N": N, "Reverse": reverse}, grid)


def gradients(specs: Inputs[Spec]) -> Launch:
    """Gives each head's share of the gradients of B, C and the logarithms of the decay."""
    (rows, T, H, _), N = specs.x.shape, specs.B.shape[3]
    buffers = sequence.located(specs) | fields("B C") | passed("records")
    buffers |= {"u": Field("x")} | passed("g states d_states")
    outputs = floats(dB=(rows, T, H, N), dC=(rows, T, H, N), d_logs=(rows, T, H, N // 8))
    return Launch("ssd/gradients", buffers, outputs, {}, (N // 8, _segments(specs)))
