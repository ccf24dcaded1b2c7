"""`states_at`: one pass over the tokens, in pieces that end where the states are wanted."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from mlxkernels.core.arrays import Array, namespace
from mlxkernels.core.kernel import AnySignature
from mlxkernels.core.op import Results, Role
from mlxkernels.core.tracing import mlx_probe


def are_stops(signature: AnySignature, wanted: Sequence[int]) -> bool:
    """Whether a kernel may give these states itself. It has no rule to transform them by."""
    T = signature.op.first(signature.specs, Role.TOKENS).shape[1]
    is_rising = all(a < b for a, b in itertools.pairwise([0, *wanted, T]))
    return bool(wanted) and is_rising and not mlx_probe().may_be_tracing()


def run(
    signature: AnySignature, inputs: Any, wanted: Sequence[int], run_piece: Callable[[Any], Results]
) -> tuple[Array, ...]:
    """The op's results, and then each state at the wanted positions, stacked on axis 1."""
    op, xp = signature.op, namespace(signature.kind)
    pieces: list[Results] = []
    states_after: dict[int, Results] = {}
    start, states = 0, [getattr(inputs, name) for name in op.states]
    for stop in sorted({*wanted, op.first(inputs, Role.TOKENS).shape[1]}):
        tokens = operator.itemgetter((slice(None), slice(start, stop)))
        piece = op.map(inputs, tokens, Role.TOKENS, Role.MASK)
        changes = dict(zip(op.states, states, strict=True))
        for name, offsets in op.given(inputs, Role.OFFSETS).items():
            changes[name] = xp.clip(offsets - start, 0, stop - start)
        results = run_piece(op.replace(piece, changes))
        pieces.append(results[: -len(states)])
        states = list(results[-len(states) :])
        states_after[stop], start = states, stop

    outputs = [
        parts[0] if len(parts) == 1 else xp.concatenate(list(parts), axis=1)
        for parts in zip(*pieces, strict=True)
    ]
    stacks = [
        xp.stack([states_after[t][index] for t in wanted], axis=1)
        if wanted
        else last[:, None][:, :0]
        for index, last in enumerate(states)
    ]
    return *outputs, *states, *stacks
