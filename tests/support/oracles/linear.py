"""The product with a weight in float64. MLX itself unpacks the codes of a quantized weight."""

import mlx.core as mx
import numpy as np

from tests.support import arrays


def dense_weight(weight, scales=None, biases=None, **layout):
    if scales is None:
        return weight.astype(np.float64)
    words = arrays.to_library(weight, "mlx")
    if biases is None:
        return np.float64(mx.dequantize(words, mx.array(scales), dtype=mx.float32, **layout))
    codes = mx.dequantize(words, mx.ones(scales.shape), mx.zeros(scales.shape), **layout)
    by_group = np.float64(codes).reshape(*scales.shape, -1)
    scales, biases = (x.astype(np.float64)[..., None] for x in (scales, biases))
    return (by_group * scales + biases).reshape(codes.shape)


def linear(x, weight, scales=None, biases=None, bias=None, **layout):
    y = x.astype(np.float64) @ dense_weight(weight, scales, biases, **layout).T
    return y if bias is None else y + bias.astype(np.float64)


def gradients(dy, x, weight, scales=None, biases=None, bias=None, **layout):
    """The weight is linear in its scales, so unit scales and no biases give its codes."""
    dy, rows = dy.astype(np.float64), x.astype(np.float64).reshape(-1, x.shape[-1])
    flat = dy.reshape(len(rows), -1)
    found = {"x": dy @ dense_weight(weight, scales, biases, **layout)}
    if scales is None:
        found["weight"] = flat.T @ rows
    elif biases is not None:
        codes = dense_weight(weight, np.ones_like(scales), np.zeros_like(biases), **layout)
        found["scales"] = (flat.T @ rows * codes).reshape(*scales.shape, -1).sum(axis=2)
        found["biases"] = (flat.T @ rows).reshape(*scales.shape, -1).sum(axis=2)
    return found if bias is None else found | {"bias": flat.sum(axis=0)}
