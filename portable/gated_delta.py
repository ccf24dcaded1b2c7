"""The gated delta rule for XLA: batched matrix products for chunks, and a scan for the state."""

import jax
import jax.numpy as jnp

from mlxkernels._arrays import Array, Namespace
from mlxkernels._math import gated_delta as rule
from mlxkernels._math.gated_delta import Inputs, Options
from mlxkernels._math.sequence import pad_tokens

# Chunk-local work is batched over at most this many tokens. A GPU wants large batches, and a CPU
# wants temporaries that stay in its caches.
_BLOCK = {"cpu": 32, "default": 1024}


def extend(xp: Namespace, inputs: Inputs, length: int) -> Inputs:
    """The same call with masked tokens appended up to `length`."""
    B, T = inputs.q.shape[:2]
    if length == T:
        return inputs
    mask = xp.ones((B, T), xp.bool_) if inputs.mask is None else inputs.mask
    q, k, v, gamma, beta, mask = (pad_tokens(xp, x, length) for x in (*inputs[:5], mask))
    return Inputs(q, k, v, gamma, beta, inputs.state, mask)


def xla(inputs: Inputs, options: Options, platform: str) -> tuple[Array, Array]:
    B, T, _, Hv, _, Dv = inputs.sizes
    if T == 1:
        return rule.stepwise(jnp, inputs, options)
    size = rule.chunk_size(inputs)
    count = -(-T // _BLOCK[platform])
    block = -(-T // (count * size)) * size
    padded = extend(jnp, inputs._replace(state=None), count * block)
    blocks = jax.tree.map(lambda x: x.reshape(B, count, block, *x.shape[2:]).swapaxes(0, 1), padded)

    @jax.checkpoint
    def step(state: Array, part: Inputs) -> tuple[Array, Array]:
        chunks = rule.chunks(jnp, rule.tokens(jnp, part, options), size)
        state, outputs = jax.lax.scan(rule.advance, state, chunks)
        return state, rule.join(outputs, part.v)

    # CUDA would otherwise round float32 operands to TF32.
    with jax.default_matmul_precision("highest"):
        state, y = jax.lax.scan(step, rule.first_state(jnp, inputs), blocks)
    return y.swapaxes(0, 1).reshape(B, -1, Hv, Dv)[:, :T], state.reshape(inputs.results[1].shape)
