"""The declaration of Mamba's selective scan."""

from mlxkernels.core.arrays import Array, Namespace, Spec, dtype_name, float32
from mlxkernels.core.checks import ACTIVATIONS, COMPLEX, FLOATS
from mlxkernels.core.op import Examples, Input, InputChecker, Op, Role
from mlxkernels.ops.common.blocks import Blockwise
from mlxkernels.ops.common.mamba import Inputs, Options, condition
from mlxkernels.ops.selective_scan.reference import block, definition, reference, sizes


def check(checker: InputChecker, specs: Inputs[Spec], options: Options) -> None:
    checker.match("x", "A")
    checker.not_empty("A", specs.A, 0, "one channel and one state")
    allowed = FLOATS + COMPLEX if specs.A.dtype in COMPLEX else FLOATS
    for name, spec in (("B", specs.B), ("C", specs.C)):
        sizes = dict(checker.sizes)  # B and C need not have the same number of groups
        checker.shape(name, spec, sizes, "D N", "B T N", "B T G N")
        checker.multiple(
            "x has {} channels", sizes["D"], f"{name}'s {{}} groups", sizes.get("G", 1)
        )
        checker.dtype(name, spec, allowed)
    if specs.state is not None:
        checker.dtype("initial_state", specs.state, allowed)


def standardise(
    xp: Namespace, inputs: Inputs[Array], options: Options
) -> tuple[Inputs[Array], Options]:
    """Gives a variable B or C an axis of groups, and splits complex numbers into their parts.

    Kernels see only real arrays, so each library keeps its own rule for complex gradients.
    """
    if inputs.B.ndim == 3:
        inputs = inputs._replace(B=xp.expand_dims(inputs.B, 2))
    if inputs.C.ndim == 3:
        inputs = inputs._replace(C=xp.expand_dims(inputs.C, 2))
    if dtype_name(inputs.A) not in COMPLEX:
        return inputs, options
    A, B, C = (_to_parts(xp, x) for x in (inputs.A, inputs.B, inputs.C))
    state = None if inputs.state is None else _to_parts(xp, inputs.state)
    return inputs._replace(A=A, B=B, C=C, state=state), options._replace(is_complex=True)


def _to_parts(xp: Namespace, x: Array) -> Array:
    parts = (xp.real(x), xp.imag(x)) if dtype_name(x) in COMPLEX else (x, xp.zeros_like(x))
    return xp.concatenate([part.astype(xp.float32) for part in parts], axis=-1)


def from_parts(xp: Namespace, x: Array) -> Array:
    """The complex state that a real one stands for."""
    N = x.shape[-1] // 2
    return x[..., :N].astype(xp.complex64) + 1j * x[..., N:].astype(xp.complex64)


def describe(B: int, T: int, dtype: str, D: int, N: int) -> tuple[Inputs[Spec], Options]:
    x, projection = Spec((B, T, D), dtype), Spec((B, T, N), dtype)
    specs = Inputs(x, x, float32(D, N), projection, projection, float32(D), state=float32(B, D, N))
    return specs, Options(dt_softplus=True)


OP = Op[Inputs[Array], Inputs[Spec], Options](
    name="selective_scan",
    record=Inputs,
    inputs={
        "x": Input(Role.TOKENS, "B T D", ACTIVATIONS),
        "dt": Input(Role.TOKENS, "B T D"),
        "A": Input(Role.PARAMETER, "D N", FLOATS + COMPLEX),
        "B": Input(Role.TOKENS, None, FLOATS + COMPLEX, parameter_rank=2),
        "C": Input(Role.TOKENS, None, FLOATS + COMPLEX, parameter_rank=2),
        "D": Input(Role.PARAMETER, "D"),
        "z": Input(Role.TOKENS, "B T D"),
        "dt_bias": Input(Role.PARAMETER, "D"),
        "state": Input(Role.STATE, "D N", FLOATS + COMPLEX, argument="initial_state"),
    },
    check=check,
    standardise=standardise,
    result_layouts=("B T D", "B D N"),
    array_form=Blockwise(block, sizes),
    definition=definition,
    examples=Examples(
        describe=describe,
        condition=condition,
        reference=reference,
        real_sizes={"D": 1536, "N": 16},  # Mamba-130M
        small_sizes=[{"D": 40, "N": 16}],
        keywords={"dt_softplus": True},
        flops=lambda specs: 16 * specs.A.size,  # an exponential is a polynomial of degree five
    ),
)
