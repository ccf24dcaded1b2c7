"""What an append does to new keys and values: RoPE, the steps of `outliers`, and then the format.

Without values and with a format of floats, it prepares queries and outputs in the same way.
"""

from typing import Annotated, Generic, NamedTuple, TypeAlias

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, ShapedT, Spec
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, Op, Role
from mlxkernels.ops.kv_quantize import formats
from mlxkernels.ops.kv_quantize.reference import decode, definition

# The relative RMS error of a round trip of normal noise, by the bits of a code and its kind.
_ROUND_TRIPS = {(0, False): 2e-3, (8, True): 3e-2, (8, False): 8e-3, (4, False): 1e-1}


class Inputs(NamedTuple, Generic[ShapedT]):
    k: Annotated[ShapedT, Input(Role.TOKENS, "B T Hk D", ACTIVATIONS)]
    v: Annotated[ShapedT | None, Input(Role.TOKENS, "B T Hk D", ACTIVATIONS)]
    # For each pair, a cosine and a sine with any xPos factor.
    turns: Annotated[ShapedT | None, Input(Role.TOKENS, "B T two pairs")] = None
    # They are taken off each row's turned keys.
    centres: Annotated[ShapedT | None, Input(Role.CONSTANT, "B Hk D", ["float32"])] = None


class Options(NamedTuple):
    form: formats.Format
    group: int
    dtype: str  # of the data
    interleaved: bool = False
    mixed: bool = False

    def results(self, shape: tuple[int, ...]) -> list[Spec]:
        """The keys' store, and then the values'."""
        *rows, D = shape
        if not self.form.bits:
            return [Spec(shape, self.dtype)] * 2
        by_group = Spec((*rows, D // self.group), "bfloat16")
        return [Spec((*rows, D * self.form.bits // 32), self.dtype), by_group, by_group] * 2


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def results(specs: Inputs[Spec], options: Options) -> list[Spec]:
    both = options.results(specs.k.shape)
    return both[: len(both) // 2] if specs.v is None else both


def describe(
    B: int, T: int, dtype: str, Hk: int, D: int, bits: int, fp8: int = 0
) -> tuple[Inputs[Spec], Options]:
    rows, form = Spec((B, T, Hk, D), dtype), formats.Format(bits, bool(fp8))
    options = Options(form, 64, "uint32") if bits else Options(form, D, "bfloat16")
    return Inputs(rows, rows), options


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="kv_quantize",
    record=Inputs,
    results=results,
    definition=definition,
    no_gradient=lambda specs, options: "Storing keys and values cannot be differentiated.",
    examples=Examples(
        describe=describe,
        reference=lambda inputs, options: (inputs.k, inputs.v),
        real_sizes={"Hk": 8, "D": 128, "bits": 4},
        small_sizes=[{"Hk": 2, "D": 64, "bits": bits, "fp8": fp8} for bits, fp8 in _ROUND_TRIPS],
        decode=decode,
        rounding=lambda options: _ROUND_TRIPS[options.form],
    ),
)
