"""The gated delta rule in plain MLX ops."""

import mlx.core as mx

from mlxkernels._arrays import Array
from mlxkernels._math import gated_delta as rule
from mlxkernels._math.gated_delta import Chunk, Inputs, Options

# Chunk-local work is batched over this many tokens, which bounds the temporaries.
_BLOCK = 256


def run(inputs: Inputs, options: Options) -> tuple[Array, Array]:
    T = inputs.q.shape[1]
    if T == 1:
        return rule.stepwise(mx, inputs, options)

    size, state, outputs = rule.chunk_size(inputs), rule.first_state(mx, inputs), []
    for start in range(0, T, _BLOCK):
        stop = start + _BLOCK
        mask = None if inputs.mask is None else inputs.mask[:, start:stop]
        q, k, v, gamma, beta = (x[:, start:stop] for x in inputs[:5])
        block = Inputs(q, k, v, gamma, beta, None, mask)
        chunks = rule.chunks(mx, rule.tokens(mx, block, options), size)
        pieces = []
        for i in range(chunks.values.shape[0]):
            state, y = rule.advance(state, Chunk(*(x[i] for x in chunks)))
            pieces.append(y)
        outputs.append(rule.join(mx.stack(pieces), v))
    return mx.concatenate(outputs, axis=1), state.reshape(inputs.results[1].shape)
