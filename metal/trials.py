"""Tiny calls that compile to the same Metal code as a real one."""

from collections.abc import Hashable

from mlxkernels.core.arrays import Spec
from mlxkernels.core.kernel import AnySignature, Trial
from mlxkernels.core.op import Role
from mlxkernels.metal.launch import LEAST_DEVICE_SIZE

_TOKENS = 19  # two chunks of eight, and a ragged tail


def is_small(spec: Spec | None) -> bool:
    """MLX passes such an input in another address space, and compiles the kernel again."""
    return spec is not None and spec.size < LEAST_DEVICE_SIZE


def resized(signature: AnySignature, B: int, T: int) -> dict[str, Spec | None]:
    """The call's inputs by token and all its states, as they would be for B rows of T tokens."""
    op = signature.op
    changes: dict[str, Spec | None] = {
        name: Spec((B, T, *spec.shape[2:]), spec.dtype)
        for name, spec in op.given(signature.specs, Role.TOKENS).items()
    }
    for name, state in zip(op.states, signature.results[-len(op.states) :], strict=True):
        changes[name] = Spec((B, *state.shape[1:]), state.dtype)
    return changes


def recurrent_trial(signature: AnySignature, options: Hashable) -> Trial:
    """It has states, and where the call's small inputs allow, a mask and a ragged tail."""
    op, like = signature.op, signature.specs
    is_short = any(map(is_small, op.given(like, Role.TOKENS, Role.MASK).values()))
    B, T = op.first(like, Role.TOKENS).shape[:2] if is_short else (1, _TOKENS)
    changes = resized(signature, B, T)
    if not is_short:
        changes |= dict.fromkeys(op.declared(Role.MASK), Spec((B, T), "bool"))
    for name, offsets in op.given(like, Role.OFFSETS).items():
        changes[name] = Spec((2,), "int32") if is_small(offsets) else None
    return Trial(like._replace(**changes), options)
