"""What the layers above ask of the runtime: to run a call, explain it, or get ready for it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core import hardware
from mlxkernels.core.checks import Checker
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.kernel import Direction
from mlxkernels.core.op import AnyOp, ArraysT, OptionsT, Results, Role
from mlxkernels.runtime import plans, registry, selection, states_at
from mlxkernels.runtime.call import AnyCall, Call, Explanation


def run(
    call: Call[ArraysT, OptionsT], stock: Callable[[ArraysT], Results] | None = None
) -> tuple[Any, ...]:
    """The op's results, as arrays of the library that it was given.

    `stock` is mlx-lm's own kernel for this call. It runs instead if tuning found it faster.
    """
    plan = plans.find(call)
    inputs = call.inputs if plan.prepare is None else plan.prepare(call.inputs)
    if not plan.stock_is_faster:
        stock = None
    if call.states_at is None:
        return tuple(plan.run(inputs) if stock is None else stock(inputs))
    wanted = _positions(call)
    if plan.with_stops and stock is None and states_at.are_stops(plan.signature, wanted):
        return tuple(plan.with_stops(wanted)(inputs))
    run_piece = stock or plans.replanner(call, plan.signature)
    return states_at.run(plan.signature, inputs, wanted, run_piece)


def explain(call: AnyCall) -> Explanation:
    """Checks the call as `run` does, and builds its kernel, but runs nothing."""
    plan = plans.find(call)
    inputs = call.inputs if plan.prepare is None else plan.prepare(call.inputs)
    if call.states_at is not None:
        _positions(call)
    return plan.explain(inputs)


def get_ready(ops: Sequence[AnyOp], directions: Sequence[Direction]) -> None:
    """Builds together the kernels that these ops will need for MLX arrays."""
    wish = selection.backend_request(Checker("mlxkernels"), None)
    name = wish.name if wish else selection.first_backend("mlx", hardware.mlx_platform())
    with contextlib.suppress(UnsupportedError):  # the first call will report it
        registry.backend(name).prepare(ops, directions)


def _positions(call: AnyCall) -> tuple[int, ...]:
    T = call.op.first(call.inputs, Role.TOKENS).shape[1]
    return Checker(call.title or call.op.name).positions(call.states_at, T)
