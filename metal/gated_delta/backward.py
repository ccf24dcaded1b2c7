"""Chooses and launches the backward kernels. backward.h has the plan."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.gated_delta import Inputs, Options, around_kernel
from mlxkernels._math.inputs import mean_length, sequences
from mlxkernels._math.sequence import masked
from mlxkernels.metal.gated_delta import shared
from mlxkernels.metal.kernel import Compiler, floats, launch, or_placeholder

VARIANTS = ("simdgroup", "sequential")  # the order of stepping down
STAND_INS = {"nax": "simdgroup"}

_SEGMENT = 64  # kSegment in common.h
_SPAN = 16  # kSpan in sequential_keys.metal

refusal = shared.refusal


def preferred(inputs: Inputs) -> tuple[str, str]:
    if mean_length(inputs) < shared.MIN_CHUNKED_TOKENS:
        return "sequential", f"under {shared.MIN_CHUNKED_TOKENS} tokens"
    return "simdgroup", "a long call"


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    return around_kernel(
        mx,
        call.inputs,
        call.options,
        lambda inputs, options: _gradients(compiler, variant, inputs, options, call.cotangents),
    )


def _gradients(
    compiler: Compiler, variant: str, inputs: Inputs, options: Options, cotangents: Sequence[Array]
) -> tuple[Array, ...]:
    B, T, Hk, Hv, Dk, Dv = inputs.sizes
    dy, d_last = cotangents
    common = shared.located(inputs, options) | shared.gates(inputs, options)
    template = shared.key_template(inputs)
    if variant == "simdgroup":
        common["records"] = shared.prepare(compiler, inputs, options, 8, backward=True)

    def kernel(name: str, buffers: Any, outputs: Any, grid: Any, **more: Any) -> list[Array]:
        file = f"gated_delta/{name}"
        return launch(compiler, file, common | buffers, floats(**outputs), template | more, grid)

    def sweep(values: Array, state: Array | None, reverse: bool) -> list[Array]:
        lanes = shared.row_packing(Dk) if variant == "sequential" else 4
        return kernel(
            f"{variant}_sweep",
            {"values": values, "state": or_placeholder(state, mx.float32)},
            {
                "signal": values.shape,
                "kept": (shared.spans(inputs, _SEGMENT), Dv, Dk),
                "last": d_last.shape,
            },
            (-(-Dv * lanes // 32), sequences(inputs) * Hv),
            Reverse=reverse,
            **({"Lanes": lanes} if variant == "sequential" else {}),
        )

    errors, states, _ = sweep(inputs.v, inputs.state, reverse=False)
    du, d_states, d_first = sweep(dy, d_last, reverse=True)
    signals = {"errors": errors, "du": du, "dy": dy}
    kept = {"states": states, "d_states": d_states}
    by_head = dict.fromkeys(("dq", "dk", "d_decay"), (B, T, Hv, Dk))
    if variant == "sequential":
        grid = -(-Dk // 32), shared.spans(inputs, _SPAN)
        dq, dk, d_decay = kernel("sequential_keys", signals | kept, by_head, grid)
    else:
        chunks = shared.spans(inputs, 8)
        shapes = {"projections": (B, T, Hv, 3, Dk), "overlaps": (chunks, Dk)}
        grid = Dk // 8, shared.spans(inputs, _SEGMENT)
        projected = dict(zip(shapes, kernel("project", signals | kept, shapes, grid), strict=True))
        dq, dk, d_decay = kernel("simdgroup_keys", signals | projected, by_head, (chunks, 1))

    # MLX's reductions have a fixed order for a given shape, so results repeat exactly.
    dq, dk = (x.reshape(B, T, Hk, Hv // Hk, Dk).sum(axis=3) for x in (dq, dk))
    dv = masked(mx, inputs.beta, inputs.mask)[..., None] * du
    d_decay = d_decay if inputs.per_key else d_decay.sum(axis=-1)
    return dq, dk, dv, d_decay, (du * errors).sum(axis=-1), d_first
