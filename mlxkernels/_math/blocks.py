"""Runs any recurrence block by block, forward and backward, in bounded memory.

The backward pass keeps one state for each block. It recomputes a block, differentiates it, and lets
it go before it turns to the one before.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from mlxkernels._arrays import Array, Namespace
from mlxkernels._math.packing import Batched, Packed
from mlxkernels._math.sequence import masked

# step(sequences, mask, state) gives y and the next state.
Step: TypeAlias = Callable[[Sequence[Array], Array | None, Array], tuple[Array, Array]]


class Engine(NamedTuple):
    """What MLX and JAX spell differently."""

    xp: Namespace
    scan: Callable[..., Any]  # as jax.lax.scan(step, carry, xs, reverse=...)
    vjp: Callable[..., Sequence[Array]]  # (function, primals, cotangents) to gradients
    after: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]  # delays the first
    block: int  # the most tokens in a block


def layout(engine: Engine, B: int, T: int, offsets: Array | None, chunk: int) -> Batched | Packed:
    """Blocks of whole chunks, or of one shorter chunk if the sequences are short."""
    length = T if offsets is None else -(-T // (offsets.shape[0] - 1))
    chunk = min(chunk, 1 << (length - 1).bit_length())
    if offsets is None:
        count = -(-T // engine.block)
        return Batched(engine.xp, B, T, -(-T // (count * chunk)) * chunk)
    # Every sequence may pad its last block, so blocks stay under a quarter of the mean length.
    size = max(chunk, min(engine.block, length // 4) // chunk * chunk)
    return Packed(engine.xp, offsets, T, size)


class Recurrence(NamedTuple):
    engine: Engine
    blocks: Batched | Packed
    step: Step
    sequences: Sequence[Array]
    mask: Array | None
    initial: Array


def forward(recurrence: Recurrence) -> tuple[Array, Array]:
    engine, blocks, step, sequences, mask, initial = recurrence

    def body(state: Array, block: Any) -> tuple[Array, Array]:
        y, state = step(block[0], block[1], state)
        return state, y

    parts = tuple(map(blocks.split, sequences)), blocks.live(mask)
    state, y = _carry(engine, blocks, body, initial, parts, reverse=False)
    return blocks.join(y), state


def backward(recurrence: Recurrence, cotangents: Sequence[Array]) -> tuple[Array, ...]:
    """The gradients of the sequences, and then of the initial state."""
    engine, blocks, step, sequences, mask, initial = recurrence

    def replay(state: Array, block: Any) -> tuple[Array, Array]:
        return step(block[0], block[1], state)[1], state

    def body(d_state: Array, block: Any) -> tuple[Array, tuple[Array, ...]]:
        (part, live), state, dy = block
        *part, state = engine.after([*part, state], [d_state])
        dy = masked(engine.xp, dy, live).astype(dy.dtype)
        *gradients, d_state = engine.vjp(
            lambda *primals: step(primals[:-1], live, primals[-1]), [*part, state], (dy, d_state)
        )
        # Without this, a lazy library would finish the whole chain of states first, and hold
        # every block's temporaries for the other gradients.
        return engine.after([d_state], gradients)[0], tuple(gradients)

    parts = tuple(map(blocks.split, sequences)), blocks.live(mask)
    _, states = _carry(engine, blocks, replay, initial, parts, reverse=False)
    dy, d_last = cotangents
    xs = parts, states, blocks.split(dy)
    d_initial, gradients = _carry(engine, blocks, body, d_last, xs, reverse=True)
    return *map(blocks.join, gradients), d_initial


def _carry(
    engine: Engine,
    blocks: Batched | Packed,
    body: Callable[..., Any],
    given: Array,
    xs: Any,
    reverse: bool,
) -> tuple[Array, Any]:
    """Scans `body` over the blocks. Each sequence's carry starts from its row of `given`."""
    if not isinstance(blocks, Packed):
        return engine.scan(body, given, xs, reverse=reverse)
    xp = engine.xp

    def restarting(carry: tuple[Array, Array], block: Any) -> Any:
        (state, results), (x, (sequence, first, last)) = carry, block
        enters, leaves = (last, first) if reverse else (first, last)
        state, y = body(xp.where(enters, given[sequence], state), x)
        return (state, results.at[sequence].add(xp.where(leaves, state, 0.0))), y

    untouched = xp.where(blocks.empty.reshape(-1, *[1] * (given.ndim - 1)), given, 0.0)
    carry = xp.zeros_like(given[:1]), untouched
    (_, results), ys = engine.scan(restarting, carry, (xs, blocks.edges), reverse=reverse)
    return results, ys
