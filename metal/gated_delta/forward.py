"""Chooses and launches the forward kernels."""

import mlx.core as mx

from mlxkernels._arrays import Array, dtype_name
from mlxkernels._call import Call
from mlxkernels._math.gated_delta import Inputs
from mlxkernels._math.inputs import mean_length, sequences
from mlxkernels.metal.gated_delta import shared
from mlxkernels.metal.kernel import Compiler, launch, or_placeholder

VARIANTS = ("nax", "simdgroup", "sequential")  # the order of stepping down

refusal = shared.refusal


def preferred(inputs: Inputs) -> tuple[str, str]:
    if mean_length(inputs) < shared.MIN_CHUNKED_TOKENS:
        return "sequential", f"under {shared.MIN_CHUNKED_TOKENS} tokens, one launch serves best"
    if inputs.per_key:
        return "sequential", "per-key decay needs no scratch token by token"
    if dtype_name(inputs.q) == "float32":
        return "simdgroup", "a long float32 call, which nax would cut to 11 bits"
    return "nax", "a long 16-bit call"


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    inputs, options = call.inputs, call.options
    _, _, _, Hv, Dk, Dv = inputs.sizes
    buffers = shared.located(inputs, options) | {"state": or_placeholder(inputs.state, mx.float32)}
    template = {"Element": inputs.v.dtype, **shared.key_template(inputs)}
    if variant == "sequential":
        buffers |= shared.gates(inputs, options)
        template |= {"Lanes": shared.row_packing(Dk), "L2Norm": options.qk_l2norm}
        rows = 32 // template["Lanes"]
    elif variant == "simdgroup":
        buffers["records"] = shared.prepare(compiler, inputs, options, 8)
        # Two tiles share each load of q and k, as long as the state fits 64 registers.
        template["Columns"] = 2 if Dk <= 128 else 1
        rows = 8 * template["Columns"]
    else:
        buffers["records"], rows = shared.prepare(compiler, inputs, options, 16), 16
    results = dict(zip(("y", "new_state"), inputs.results, strict=True))
    grid = -(-Dv // rows), sequences(inputs) * Hv
    return tuple(launch(compiler, f"gated_delta/{variant}", buffers, results, template, grid))
