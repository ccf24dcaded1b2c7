"""The launch plans of the sequential kernels, and the buffers that all Mamba kernels share."""

import math

from mlxkernels.core.arrays import Spec
from mlxkernels.metal import sequence
from mlxkernels.metal.launch import (
    SIMD_WIDTH,
    Buffer,
    Field,
    Launch,
    fields,
    floats,
    optional,
    passed,
)
from mlxkernels.ops.common.mamba import Inputs, Options

_SEGMENT, _SPAN = 32, 16  # as in backward.h


def located(specs: Inputs[Spec], options: Options) -> dict[str, Buffer]:
    """What common.h needs to find a sequence, and to know which inputs were given."""
    has_skip, skip_by_head = specs.D is not None, specs.D is not None and specs.D.ndim == 1
    given = specs.dt_bias is not None, has_skip, skip_by_head, specs.z is not None
    return sequence.located(specs, options.dt_softplus, *given)


def time_steps(specs: Inputs[Spec], options: Options) -> dict[str, Buffer]:
    """The inputs from which a kernel computes the decay."""
    limits = {"dt_min": options.dt_min, "dt_max": options.dt_max}
    return fields("dt A") | optional(specs, dt_bias="float32") | limits


def scanned(specs: Inputs[Spec]) -> dict[str, Buffer]:
    """The inputs of a kernel that carries the state and finishes the outputs."""
    return optional(specs, D="float32", z="float32", state="float32") | fields("x B C")


def _lanes_in_a_channel(N: int, per_head: bool = False) -> int:
    """How many lanes share a channel's states, so that each holds about four.

    SSD has no decay to work out for each state, so a whole simdgroup takes a channel if it can.
    """
    if per_head and N >= SIMD_WIDTH:
        return SIMD_WIDTH
    return next((lanes for lanes in (4, 8, 16) if 4 * lanes >= N), SIMD_WIDTH)


def sequential(specs: Inputs[Spec], options: Options) -> Launch:
    (_, _, H, *head), N = specs.x.shape, specs.B.shape[-1]
    lanes, P = _lanes_in_a_channel(N, per_head=bool(head)), math.prod(head)
    sizes = dict(zip(("B_groups", "C_groups", "head_size"), (*specs.groups, P), strict=True))
    return Launch(
        "mamba/sequential",
        located(specs, options) | time_steps(specs, options) | scanned(specs) | sizes,
        sequence.outputs(specs),
        {"Element": specs.x.dtype, "N": N, "Lanes": lanes, "PerHead": bool(head)},
        (-(-H * P * lanes // 32), specs.sequences),
    )


def sweep(specs: Inputs[Spec], reverse: bool) -> Launch:
    """Runs a scan's state forwards, or its gradient backwards, and keeps checkpoints."""
    (D, N), (B_groups, C_groups) = specs.A.shape, specs.groups
    buffers = sequence.located(specs) | fields("dt A") | passed("signal")
    buffers["projection"] = Field("C" if reverse else "B")
    buffers["groups"] = C_groups if reverse else B_groups
    buffers |= passed("state") if reverse else optional(specs, state="float32")
    outputs = floats(kept=(sequence.slots(specs, _SEGMENT), N, D), last=(specs.sequences, D, N))
    lanes = _lanes_in_a_channel(N)
    grid = -(-D * lanes // 32), specs.sequences
    return Launch(
        "mamba/sweep", buffers, outputs, {"N": N, "Lanes": lanes, "Reverse": reverse}, grid
    )


def gradients(specs: Inputs[Spec]) -> Launch:
    """Replays both sweeps from their checkpoints, and gives shares of all other gradients."""
    (rows, T, D), N, (B_groups, C_groups) = specs.x.shape, specs.A.shape[1], specs.groups
    unit, spans = D // math.lcm(max(B_groups, 1), max(C_groups, 1)), sequence.slots(specs, _SPAN)
    slabs, by_span = D // unit * -(-unit // 32), (spans, D, N)
    dB, dC = ((rows, T, slabs, N) if groups else by_span for groups in specs.groups)
    buffers = sequence.located(specs) | fields("dt A") | {"u": Field("x")} | passed("g")
    buffers |= fields("B C") | passed("states d_states")
    buffers |= {"B_groups": B_groups, "C_groups": C_groups, "unit": unit}
    outputs = floats(du=specs.x.shape, d_dt=specs.x.shape, dA=by_span, dB=dB, dC=dC)
    return Launch("mamba/gradients", buffers, outputs, {}, (slabs, spans))
