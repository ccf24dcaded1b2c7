"""The declaration of the causal convolution."""

from typing import Annotated, Generic, NamedTuple, TypeAlias

from mlxkernels.core import kernel
from mlxkernels.core.arrays import Array, ShapedT, Spec, spec_of
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import MASK, OFFSETS, Examples, Input, InputChecker, Op, Role
from mlxkernels.ops.causal_conv1d.reference import block, definition, reference, sizes
from mlxkernels.ops.common.blocks import Blockwise
from mlxkernels.ops.common.sequence import count_sequences

_MAX_TAPS = 64  # every back end unrolls them


class Inputs(NamedTuple, Generic[ShapedT]):
    x: Annotated[ShapedT, Input(Role.TOKENS, "B T C", ACTIVATIONS)]
    weight: Annotated[ShapedT, Input(Role.PARAMETER, "C K")]
    bias: Annotated[ShapedT | None, Input(Role.PARAMETER, "C")] = None
    # It has the dtype of x.
    state: Annotated[ShapedT | None, Input(Role.STATE, "K-1 C", argument="initial_state")] = None
    mask: Annotated[ShapedT | None, MASK] = None
    offsets: Annotated[ShapedT | None, OFFSETS] = None

    @property
    def sequences(self) -> int:
        return count_sequences(self.x, self.offsets)

    @property
    def results(self) -> tuple[Spec, Spec]:
        """The specs of y and of the last state."""
        (C, K), y = self.weight.shape, spec_of(self.x)
        return y, Spec((self.sequences, K - 1, C), y.dtype)


class Options(NamedTuple):
    silu: bool


Signature: TypeAlias = kernel.Signature[Inputs[Array], Inputs[Spec], Options]


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x", "weight")
    checker.not_empty("weight", specs.weight, 0, "one channel and one tap")
    if (K := checker.sizes["K"]) > _MAX_TAPS:
        raise checker.value_error(f"weight has {K} taps; expected at most {_MAX_TAPS}.")
    checker.sizes["K-1"] = K - 1


def describe(B: int, T: int, dtype: str, C: int, K: int) -> tuple[Inputs[Spec], Options]:
    x, weight, state = (Spec(shape, dtype) for shape in ((B, T, C), (C, K), (B, K - 1, C)))
    return Inputs(x, weight, state=state), Options(silu=True)


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="causal_conv1d",
    record=Inputs,
    check=check,
    result_layouts=("B T C", "B K-1 C"),
    array_form=Blockwise(block, sizes),
    definition=definition,
    examples=Examples(
        describe=describe,
        reference=reference,
        real_sizes={"C": 8192, "K": 4},  # Qwen3.5-4B
        small_sizes=[{"C": 40, "K": 4}],
        keywords={"activation": "silu"},
        flops=lambda specs: 2 * specs.weight.size,
    ),
)
