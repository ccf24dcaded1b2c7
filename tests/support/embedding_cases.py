"""Compares the lookup in a quantized table with MLX's own unpacking in float32."""

import mlx.core as mx
import numpy as np

from mlxkernels.ops.linear.weights import Layout
from mlxkernels.ops.rowwise import embedding
from tests.support import arrays
from tests.support.rowwise_cases import as_function, noise

TOKENS = np.array([[0, 10, -1], [-11, 4, 4]], np.int32)


def check(target, dtype, bits, group):
    words = np.random.default_rng(0).integers(2**32, size=(11, 8 * bits), dtype=np.uint32)
    scales, biases = (noise((11, 256 // group), dtype, seed) for seed in (1, 2))
    factors = (mx.array(x.astype(np.float32)) for x in (scales, biases))
    table = np.array(mx.dequantize(mx.array(words), *factors, group, bits), np.float64)
    look_up = as_function(embedding.OP, Layout("affine", bits, group))
    (y,) = target.run(look_up, x=TOKENS, weight=words, scales=scales, biases=biases)
    assert y.dtype == arrays.DTYPES[dtype]
    target.assert_close([y], [table[TOKENS]])
