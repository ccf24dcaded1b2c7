"""The array form of any recurrence: block by block, forward and backward, in bounded memory.

The backward pass keeps the states once for each block. It recomputes a block, differentiates it,
and lets it go before it turns to the one before.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from mlxkernels.core.arrays import Array, Namespace, cast
from mlxkernels.core.engine import Arrays, Engine
from mlxkernels.core.op import AnyOp, ArraysT, OptionsT, Results, Role
from mlxkernels.ops.common.packing import Batched, Packed
from mlxkernels.ops.common.sequence import first_state, masked


@dataclass(frozen=True)
class Blockwise(Generic[ArraysT, OptionsT]):
    """An array form that gets masks, packing and gradients from the rule for one block."""

    # The results of one block. Its states are given in float32, and it is never packed.
    block: Callable[[Engine, ArraysT, OptionsT], Results]
    # The tokens in a chunk, and the most in a block. A block is made of whole chunks.
    sizes: Callable[[Engine, ArraysT], tuple[int, int]]
    # What the backward pass differentiates, if not `block`. A block that zeroes a token with a NaN,
    # to keep that from earlier outputs, would also hide it from the gradients.
    backward_block: Callable[[Engine, ArraysT, OptionsT], Results] | None = None

    def __call__(
        self, engine: Engine, op: AnyOp, inputs: ArraysT, options: OptionsT, cotangents: Results
    ) -> Results:
        if not cotangents:
            return _Recurrence(engine, op, self, inputs, options).forward()
        rule = Blockwise(self.backward_block or self.block, self.sizes)
        return _Recurrence(engine, op, rule, inputs, options).backward(cotangents)


def is_finite(xp: Namespace, x: Array) -> Array:
    """As `isfinite`, for which MLX takes twice as many ops."""
    return xp.abs(x) < math.inf


def layout(
    xp: Namespace, B: int, T: int, offsets: Array | None, chunk: int, block: int
) -> Batched | Packed:
    """Blocks of whole chunks, or of one shorter chunk if the sequences are short."""
    length = T if offsets is None else -(-T // (offsets.shape[0] - 1))
    chunk = min(chunk, 1 << (length - 1).bit_length())
    if offsets is None:
        count = -(-T // block)
        return Batched(xp, B, T, -(-T // (count * chunk)) * chunk)
    # Every sequence may pad its last block, so blocks stay under a quarter of the mean length.
    return Packed(xp, offsets, T, max(chunk, min(block, length // 4) // chunk * chunk))


class _Recurrence:
    """One call, cut into blocks.

    `Engine.after` keeps a lazy library from working on many blocks at once, which would hold all
    their temporaries: it would finish the whole chain of states first, or all that needs no state.
    """

    def __init__(
        self, engine: Engine, op: AnyOp, rule: Blockwise[Any, Any], inputs: Any, options: Any
    ) -> None:
        self.engine, self.op, self.rule = engine, op, rule
        self.inputs, self.options = inputs, options
        xp, tokens = engine.xp, op.given(inputs, Role.TOKENS)
        B, T = op.first(inputs, Role.TOKENS).shape[:2]
        self.blocks = layout(xp, B, T, op.first(inputs, Role.OFFSETS), *rule.sizes(engine, inputs))
        live = self.blocks.live(op.first(inputs, Role.MASK))
        self.parts = tuple(map(self.blocks.split, tokens.values())), live

        parameters = op.given(inputs, Role.PARAMETER)
        self.parameters = [cast(xp, x, "float32") for x in parameters.values()]
        self.token_names, self.names = list(tokens), [*tokens, *parameters]

        self.state_specs = op.results(op.specs_of(inputs), options)[-len(op.states) :]
        self.first_states = tuple(
            first_state(xp, getattr(inputs, name), spec.shape)
            for name, spec in zip(op.states, self.state_specs, strict=True)
        )

    def step(self, live: Array | None, *arrays: Array) -> Results:
        """One block's results, from its tokens, the parameters and the states."""
        op = self.op
        changes: dict[str, Array | None] = dict(zip([*self.names, *op.states], arrays, strict=True))
        changes |= dict.fromkeys(op.declared(Role.MASK), live)
        changes |= dict.fromkeys(op.declared(Role.OFFSETS))
        return tuple(self.rule.block(self.engine, op.replace(self.inputs, changes), self.options))

    def split_states(self, arrays: Arrays) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """Separates the arrays at the end, of which there is one for each state."""
        count = len(self.op.states)
        return tuple(arrays[:-count]), tuple(arrays[-count:])

    def advance(self, states: Arrays, block: Any) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """A block's outputs, and the states after it."""
        tokens, live = block
        delayed = self.engine.after(tokens, states)
        return self.split_states(self.step(live, *delayed, *self.parameters, *states))

    def forward(self) -> Results:
        def body(states: Arrays, block: Any) -> tuple[Arrays, Arrays]:
            outputs, states = self.advance(states, block)
            return tuple(self.engine.after(states, outputs)), outputs

        states, outputs = self.carry(body, self.first_states, self.parts)
        pairs = zip(states, self.state_specs, strict=True)
        last = [cast(self.engine.xp, state, spec.dtype) for state, spec in pairs]
        return *map(self.blocks.join, outputs), *last

    def backward(self, cotangents: Results) -> Results:
        engine, xp = self.engine, self.engine.xp
        d_outputs, d_last = self.split_states(cotangents)

        def replay(states: Arrays, block: Any) -> tuple[Arrays, Arrays]:
            return self.advance(states, block)[1], states

        def body(d_states: Arrays, block: Any) -> tuple[Arrays, Arrays]:
            (tokens, live), states, signals = block
            operands = [*tokens, *self.parameters]
            # In float32, or the shares of an input that is used twice would be added in 16 bits.
            wide = [cast(xp, x, "float32") for x in engine.after([*operands, *states], d_states)]
            weights = *(masked(xp, signal, live) for signal in signals), *d_states
            found = engine.vjp(lambda *arrays: self.step(live, *arrays), wide, weights)
            shares, d_states = self.split_states(found)
            shares = tuple(d.astype(x.dtype) for d, x in zip(shares, operands, strict=True))
            return tuple(engine.after(d_states, shares)), shares

        _, kept = self.carry(replay, self.first_states, self.parts)
        blocks = self.parts, kept, tuple(map(self.blocks.split, d_outputs))
        wide_last = tuple(cast(xp, x, "float32") for x in d_last)
        d_first, by_block = self.carry(body, wide_last, blocks, reverse=True)

        totals, mask = {}, self.op.first(self.inputs, Role.MASK)
        for name, shares in zip(self.names, by_block, strict=True):
            total = self.blocks.join(shares) if name in self.token_names else shares.sum(axis=0)
            if name in self.token_names and mask is not None:
                # MLX differentiates a selection by a product, which passes a NaN to masked tokens.
                total = masked(xp, total, mask)
            totals[name] = total.astype(getattr(self.inputs, name).dtype)
        for name, gradient, like in zip(self.op.states, d_first, d_last, strict=True):
            totals[name] = gradient.astype(like.dtype)
        return tuple(totals[name] for name in self.op.differentiable(self.inputs))

    def carry(
        self, body: Callable[..., Any], given: Arrays, xs: Any, reverse: bool = False
    ) -> tuple[Arrays, Any]:
        """Scans `body` over the blocks. Each sequence's carry starts from its rows of `given`."""
        xp, scan, blocks = self.engine.xp, self.engine.scan, self.blocks
        if not isinstance(blocks, Packed):
            return scan(body, given, xs, reverse=reverse)

        def restarting(carry: tuple[Arrays, Any], block: Any) -> Any:
            (states, results), (x, (sequence, first, last)) = carry, block
            enters, leaves = (last, first) if reverse else (first, last)
            starts = zip(given, states, strict=True)
            states, y = body(tuple(xp.where(enters, new[sequence], old) for new, old in starts), x)
            ends = zip(results, states, strict=True)
            results = tuple(rows.at[sequence].add(xp.where(leaves, end, 0.0)) for rows, end in ends)
            return (states, results), y

        # A sequence without tokens has no block, and keeps what it was given.
        untouched = tuple(
            xp.where(blocks.empty.reshape(-1, *[1] * (x.ndim - 1)), x, 0.0) for x in given
        )
        carry = tuple(xp.zeros_like(x[:1]) for x in given), untouched
        (_, results), ys = scan(restarting, carry, (xs, blocks.edges), reverse=reverse)
        return results, ys
