"""Grids, buffers and template arguments of the gated delta kernels."""

from typing import Any

import mlx.core as mx

from mlxkernels._arrays import Array, Spec
from mlxkernels._math.gated_delta import Inputs, Options
from mlxkernels.metal.kernel import Compiler, launch, or_placeholder

_CHUNK = {"simdgroup": 8, "nax": 16}


def run(compiler: Compiler, variant: str, inputs: Inputs, options: Options) -> tuple[Array, ...]:
    B, T, _, Hv, Dk, Dv = inputs.sizes
    given = options.log_decay, inputs.state is not None, inputs.mask is not None
    shared = {
        "q": inputs.q,
        "k": inputs.k,
        "v": inputs.v,
        "mask": or_placeholder(inputs.mask, mx.bool_),
        "flags": sum(flag << bit for bit, flag in enumerate(given)),  # as in common.h
    }
    gates = {"gamma": inputs.gamma, "beta": inputs.beta, "scale": options.scale}
    state = {"state": or_placeholder(inputs.state, mx.float32)}
    results = dict(zip(("y", "new_state"), inputs.results, strict=True))
    keys = {"Dk": Dk, "PerKey": inputs.per_key}
    template: dict[str, Any] = {"Element": inputs.v.dtype, **keys}

    if variant == "sequential":
        lanes = 4 if Dk <= 128 else 8
        rows, buffers = 32 // lanes, shared | gates | state
        template |= {"Lanes": lanes, "L2Norm": options.qk_l2norm}
    else:
        C, width = _CHUNK[variant], Dk if inputs.per_key else 1
        chunks = -(-T // C)
        (records,) = launch(
            compiler,
            "gated_delta/prepare",
            shared | gates,
            {"records": Spec((B * Hv, chunks, C * (2 * C + 3 + 2 * width)), "float32")},
            {"C": C, "L2Norm": options.qk_l2norm, **keys},
            (chunks, B * Hv),
        )
        rows, buffers = 16, shared | state | {"records": records}
        if variant == "simdgroup":
            # Two tiles share each load of q and k, as long as the state fits 64 registers.
            rows = 16 if Dk <= 128 else 8
            template["Columns"] = rows // 8
    grid = -(-Dv // rows), B * Hv
    return tuple(launch(compiler, f"gated_delta/{variant}", buffers, results, template, grid))
