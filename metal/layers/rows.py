"""What the rows of all layers share: their limits, their stops and their check at first use."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from mlxkernels.core.arrays import Spec
from mlxkernels.core.kernel import STEP, AnyKernel, AnySignature, Kernel, Trial
from mlxkernels.core.op import AnyOp, Role
from mlxkernels.metal.launch import LEAST_DEVICE_SIZE, MAX_COUNT
from mlxkernels.metal.layers.launches import RUN, STEP_TOKENS
from mlxkernels.metal.trials import is_small, resized
from mlxkernels.ops.layers.common import Convolution

_MOST_TAPS = 8  # they and the window live in registers, for four channels
_SHARED_FLOATS = 8192  # in the 32 KiB of a threadgroup
# Stages hand one another 16-bit arrays, whose rounding reaches even the float32 state.
_ROUNDING = {"float16": 2e-3, "bfloat16": 1e-2}


def refusal(
    signature: AnySignature, sizes: Iterable[int], convolutions: Sequence[Convolution[Spec]] = ()
) -> str | None:
    """The limits of every kernel. `sizes` count channels that must come in whole runs."""
    for size in sizes:
        if size % RUN:
            return f"the fused kernels need head and state sizes in multiples of {RUN}, not {size}"
    for conv in convolutions:
        if not 2 <= conv.weight.shape[1] <= _MOST_TAPS:
            return f"the fused kernels take 2 to {_MOST_TAPS} taps, not {conv.weight.shape[1]}"
    tokens = signature.op.given(signature.specs, Role.TOKENS).values()
    if max(x.size for x in [*tokens, *signature.results]) > RUN * MAX_COUNT // 2:
        return f"the fused kernels take arrays of up to {RUN * MAX_COUNT // 2} elements"
    return None


def step_refusal(groups: int, kept: int, most: int, shared: int) -> str | None:
    """A step keeps `kept` elements of the state in a lane, and `shared` floats for each token."""
    if not groups or kept > most or STEP_TOKENS * shared > _SHARED_FLOATS:
        return "the heads do not fit the fused step"
    return None


def step_row(op: AnyOp, supports: Callable[[AnySignature], str | None]) -> partial[AnyKernel]:
    """Makes the row of a fused step, given its `bind`. `supports` need not look at the length."""

    def trial(signature: AnySignature) -> Trial:
        if signature.mean_length == 1:
            return _trial(signature, [(1, 1), (8, 1)])
        return _trial(signature, [(1, STEP_TOKENS), (1, STEP_TOKENS - 1)])

    def fits(signature: AnySignature) -> str | None:
        if signature.mean_length > STEP_TOKENS:
            return f"a fused step takes up to {STEP_TOKENS} tokens"
        return supports(signature)

    return partial(
        Kernel, op=op, variant=STEP, summary="the fused step", supports=fits, trial=trial
    )


def long_row(op: AnyOp, variant: str, summary: str) -> partial[AnyKernel]:
    """The same for a row that takes any number of tokens. Its trial has two spans."""
    trial = partial(_trial, shapes=[(1, 35), (1, 1), (1, 7)], in_stages=variant == "staged")
    return partial(Kernel, op=op, variant=variant, summary=summary, trial=trial, takes_stops=True)


def _trial(
    signature: AnySignature, shapes: Sequence[tuple[int, int]], in_stages: bool = False
) -> Trial:
    """The first of these B and T at which the same inputs are small, or else the call's own."""
    op, like = signature.op, signature.specs
    for B, T in [*shapes, op.first(like, Role.TOKENS).shape[:2]]:
        changes = resized(signature, B, T)
        if like.mask is not None or B * T >= LEAST_DEVICE_SIZE:
            changes["mask"] = Spec((B, T), "bool")
        specs = like._replace(**changes)
        if list(map(is_small, specs)) == list(map(is_small, like)):
            break
    return Trial(specs, signature.options, _ROUNDING.get(specs[0].dtype, 0.0) if in_stages else 0.0)
