"""What the layers above ask of the runtime: to run a call, explain it, or get ready for it."""

import contextlib
from collections.abc import Sequence
from typing import Any

from mlxkernels.core import hardware
from mlxkernels.core.checks import Checker, nan_unless_valid
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.kernel import Direction
from mlxkernels.core.op import AnyOp, Role
from mlxkernels.runtime import plans, registry, selection
from mlxkernels.runtime.call import AnyCall, Explanation


def run(call: AnyCall) -> tuple[Any, ...]:
    """The op's results, as arrays of the library that it was given."""
    plan = plans.find(call)
    inputs = call.inputs if plan.prepare is None else plan.prepare(call.inputs)
    if call.states_at is None:
        results = tuple(plan.run(inputs))
    else:
        results = tuple(plan.run_with_states(inputs, _positions(call)))
    if (offsets := getattr(call.inputs, "offsets", None)) is not None:
        tokens = call.op.first(call.inputs, Role.TOKENS)
        results = nan_unless_valid(plan.signature.kind, offsets, tokens.shape[1], results)
    return results


def explain(call: AnyCall) -> Explanation:
    """Checks the call as `run` does, and builds its kernel, but runs nothing."""
    plan = plans.find(call)
    inputs = call.inputs if plan.prepare is None else plan.prepare(call.inputs)
    if call.states_at is not None:
        _positions(call)
    return plan.explain(inputs)


def get_ready(ops: Sequence[AnyOp], directions: Sequence[Direction]) -> None:
    """Builds together the kernels that these ops will need for MLX arrays."""
    request = selection.backend_request(Checker("mlxkernels"), None)
    name = request.name if request else selection.first_backend("mlx", hardware.mlx_platform())
    with contextlib.suppress(UnsupportedError):  # the first call will report it
        registry.backend(name).prepare(ops, directions)


def _positions(call: AnyCall) -> tuple[int, ...]:
    T = call.op.first(call.inputs, Role.TOKENS).shape[1]
    return Checker(call.title or call.op.name).positions(call.states_at, T)
