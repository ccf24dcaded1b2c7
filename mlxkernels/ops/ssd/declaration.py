"""The declaration of Mamba-2's scan, SSD."""

from functools import partial

from mlxkernels.core.arrays import Array, Spec, float32
from mlxkernels.core.checks import ACTIVATIONS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Role
from mlxkernels.ops.common.blocks import Blockwise
from mlxkernels.ops.common.mamba import Inputs, Options, condition
from mlxkernels.ops.ssd.reference import block, definition, reference, sizes


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x")
    checker.not_empty("x", specs.x, 2, "one head and one channel")
    checker.match("dt", "A", "B", "C")
    checker.not_empty("B", specs.B, 2, "one group and one state")
    checker.multiple("x has {} heads", checker.sizes["H"], "B's {} groups", checker.sizes["G"])


def describe(
    B: int, T: int, dtype: str, H: int, P: int, G: int, N: int
) -> tuple[Inputs[Spec], Options]:
    x, dt, projection = (Spec((B, T, *axes), dtype) for axes in ((H, P), (H,), (G, N)))
    state = float32(B, H, P, N)
    specs = Inputs(x, dt, float32(H), projection, projection, float32(H), state=state)
    return specs, Options(dt_softplus=True, dt_min=0.0)


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="ssd",
    record=Inputs,
    inputs={
        "x": Input(Role.TOKENS, "B T H P", ACTIVATIONS),
        "dt": Input(Role.TOKENS, "B T H"),
        "A": Input(Role.PARAMETER, "H"),
        "B": Input(Role.TOKENS, "B T G N"),
        "C": Input(Role.TOKENS, "B T G N"),
        "D": Input(Role.PARAMETER, "H|H P"),
        "z": Input(Role.TOKENS, "B T H P"),
        "dt_bias": Input(Role.PARAMETER, "H"),
        "state": Input(Role.STATE, "H P N", argument="initial_state"),
    },
    check=check,
    result_layouts=("B T H P", "B H P N"),
    array_form=Blockwise(block, sizes, backward_block=partial(block, contain_nan=False)),
    definition=definition,
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"H": 24, "P": 64, "G": 1, "N": 128},  # Mamba-2-130M
        small_sizes=[{"H": 2, "P": 16, "G": 1, "N": 64}],
        keywords={"dt_softplus": True},
        flops=lambda specs: 4 * specs.x.shape[2] * specs.x.shape[3] * specs.B.shape[3],
    ),
)
