"""Chooses and launches the forward kernels."""

from mlxkernels._arrays import Array
from mlxkernels._call import Call
from mlxkernels._math.inputs import mean_length, sequences
from mlxkernels._math.mamba import Inputs, Options
from mlxkernels.metal import sequence
from mlxkernels.metal.kernel import Compiler, floats, launch
from mlxkernels.metal.mamba import forward as mamba

VARIANTS = ("simdgroup", "sequential")  # the order of stepping down

_MIN_CHUNKED_TOKENS = 16
_RECORD = 152  # Record::kSize in chunked.h


def refusal(variant: str, call: Call) -> str | None:
    P, N = call.inputs.x.shape[3], call.inputs.B.shape[3]
    if variant == "simdgroup" and (P % 8 or N % 8):
        return f"the simdgroup kernel needs P and N to be multiples of 8, not {P} and {N}"
    return mamba.refusal(variant, call)


def preferred(inputs: Inputs) -> tuple[str, str]:
    if mean_length(inputs) < _MIN_CHUNKED_TOKENS:
        return "sequential", f"under {_MIN_CHUNKED_TOKENS} tokens, one launch serves best"
    return "simdgroup", "a long call"


def run(compiler: Compiler, variant: str, call: Call) -> tuple[Array, ...]:
    kernel = chunked if variant == "simdgroup" else mamba.sequential
    return kernel(compiler, call.inputs, call.options)


def prepare(compiler: Compiler, inputs: Inputs, options: Options) -> Array:
    """The records of chunked.h."""
    count = sequence.slots(inputs, 8) * inputs.x.shape[2]
    buffers = mamba.located(inputs, options) | mamba.time_steps(inputs, options)
    buffers |= {"B": inputs.B, "C": inputs.C}
    return launch(
        compiler, "ssd/prepare", buffers, floats(records=(count, _RECORD)), {}, (count, 1)
    )[0]


def chunked(compiler: Compiler, inputs: Inputs, options: Options) -> tuple[Array, ...]:
    (H, P), N = inputs.x.shape[2:], inputs.B.shape[3]
    # Two tiles share each load of B and C, as long as the state fits 64 registers.
    columns = 2 if N <= 128 and P % 16 == 0 else 1
    records = {"records": prepare(compiler, inputs, options)}
    results = launch(
        compiler,
        "ssd/simdgroup",
        mamba.located(inputs, options) | mamba.scanned(inputs) | records,
        dict(zip(("y", "new_state"), inputs.results, strict=True)),
        {"Element": inputs.x.dtype, "N": N, "Columns": columns},
        (P // (8 * columns), sequences(inputs) * H),
    )
    return tuple(results)
