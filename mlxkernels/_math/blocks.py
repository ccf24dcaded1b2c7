"""Runs any recurrence block by block, forward and backward, in bounded memory.

An op's module gives `block(engine, inputs, options)`, the results of one block from a float32
state, and `sizes(engine, inputs)`: the tokens in a chunk, and the most in a block.

The backward pass keeps one state for each block. It recomputes a block, differentiates it, and lets
it go before it turns to the one before.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlxkernels._arrays import Array, Namespace, cast
from mlxkernels._math.inputs import Inputs, first_state, operands, per_token
from mlxkernels._math.packing import Batched, Packed
from mlxkernels._math.sequence import masked


class Engine(NamedTuple):
    """What MLX and JAX spell differently."""

    xp: Namespace
    scan: Callable[..., Any]  # as jax.lax.scan(step, carry, xs, reverse=...)
    vjp: Callable[..., Sequence[Array]]  # (function, primals, cotangents) to gradients
    after: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]  # delays the first
    block: int  # the most tokens in a block
    cheap_loops: bool = False  # a step of `scan` costs no launch


def run(
    engine: Engine, rule: Any, inputs: Inputs, options: Any, cotangents: Sequence[Array] = ()
) -> tuple[Array, ...]:
    """The results of the op in the module `rule`, or with cotangents its gradients."""
    recurrence = _Recurrence(engine, rule, inputs, options)
    return recurrence.backward(*cotangents) if cotangents else recurrence.forward()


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
    def __init__(self, engine: Engine, rule: Any, inputs: Inputs, options: Any) -> None:
        self.engine, self.rule, self.inputs, self.options = engine, rule, inputs, options
        xp, tokens = engine.xp, per_token(inputs)
        B, T = inputs[0].shape[:2]
        self.blocks = layout(xp, B, T, inputs.offsets, *rule.sizes(engine, inputs))
        self.parts = tuple(map(self.blocks.split, tokens.values())), self.blocks.live(inputs.mask)
        shared = {name: x for name, x in operands(inputs).items() if name not in tokens}
        self.shared = [cast(xp, x, "float32") for x in shared.values()]
        self.names = [*tokens, *shared, "state"]

    def step(self, live: Array | None, *arrays: Array) -> tuple[Array, Array]:
        named = dict(zip(self.names, arrays, strict=True))
        block = self.inputs._replace(**named, mask=live, offsets=None)
        return self.rule.block(self.engine, block, self.options)

    # `after` keeps a lazy library from working on many blocks at once, which would hold all their
    # temporaries: it would finish the whole chain of states first, or all that needs no state.

    def forward(self) -> tuple[Array, Array]:
        engine = self.engine

        def body(state: Array, block: Any) -> tuple[Array, Array]:
            y, state = self.step(block[1], *engine.after(block[0], [state]), *self.shared, state)
            return engine.after([state], [y])[0], y

        state, y = self.carry(body, first_state(engine.xp, self.inputs), self.parts)
        return self.blocks.join(y), cast(engine.xp, state, self.inputs.results[1].dtype)

    def backward(self, dy: Array, d_last: Array) -> tuple[Array, ...]:
        engine, xp = self.engine, self.engine.xp

        def replay(state: Array, block: Any) -> tuple[Array, Array]:
            part = engine.after(block[0], [state])
            return self.step(block[1], *part, *self.shared, state)[1], state

        def body(d_state: Array, block: Any) -> tuple[Array, tuple[Array, ...]]:
            (part, live), state, dy = block
            # In float32, or the shares of an input that is used twice would be added in 16 bits.
            wide = [
                cast(xp, x, "float32")
                for x in engine.after([*part, *self.shared, state], [d_state])
            ]
            cotangents = masked(xp, dy, live), d_state
            *gradients, d_state = engine.vjp(lambda *x: self.step(live, *x), wide, cotangents)
            gradients = [
                d.astype(x.dtype) for d, x in zip(gradients, [*part, *self.shared], strict=True)
            ]
            return engine.after([d_state], gradients)[0], tuple(gradients)

        _, states = self.carry(replay, first_state(xp, self.inputs), self.parts)
        xs = self.parts, states, self.blocks.split(dy)
        d_first, by_block = self.carry(body, cast(xp, d_last, "float32"), xs, reverse=True)
        totals = {
            name: x.sum(axis=0) if name in self.inputs.shared else self.blocks.join(x)
            for name, x in zip(self.names, by_block, strict=False)
        }
        gradients = (totals[name].astype(x.dtype) for name, x in operands(self.inputs).items())
        return *gradients, d_first.astype(d_last.dtype)

    def carry(
        self, body: Callable[..., Any], given: Array, xs: Any, reverse: bool = False
    ) -> tuple[Array, Any]:
        """Scans `body` over the blocks. Each sequence's carry starts from its row of `given`."""
        xp, scan, blocks = self.engine.xp, self.engine.scan, self.blocks
        if not isinstance(blocks, Packed):
            return scan(body, given, xs, reverse=reverse)

        def restarting(carry: tuple[Array, Array], block: Any) -> Any:
            (state, results), (x, (sequence, first, last)) = carry, block
            enters, leaves = (last, first) if reverse else (first, last)
            state, y = body(xp.where(enters, given[sequence], state), x)
            return (state, results.at[sequence].add(xp.where(leaves, state, 0.0))), y

        untouched = xp.where(blocks.empty.reshape(-1, *[1] * (given.ndim - 1)), given, 0.0)
        carry = xp.zeros_like(given[:1]), untouched
        (_, results), ys = scan(restarting, carry, (xs, blocks.edges), reverse=reverse)
        return results, ys
