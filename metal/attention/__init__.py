"""Attention's Metal kernels, and their first-use check. Gradients run in plain MLX ops."""

from collections.abc import Hashable

import mlx.core as mx
import numpy as np

from mlxkernels._arrays import Array, dtype_name, present
from mlxkernels._call import Call
from mlxkernels._math import attention, formats, online_softmax
from mlxkernels.metal.attention.forward import plan
from mlxkernels.metal.first_use import Trial, is_small


def specialisation(call: Call) -> Hashable:
    tiles, splits = plan(call.inputs, call.options)
    arrays = tuple((dtype_name(x), x.shape[3]) for x in present(call.inputs[:7]))
    return arrays, call.options.form, tiles, splits > 1, tuple(map(is_small, call.inputs[7:]))


def trial(call: Call) -> Trial:
    like, random = call.inputs, np.random.default_rng(0)
    tiles, splits = plan(like, call.options)
    options = call.options._replace(scale=0.1, splits=min(splits, 3), heads_first=False)
    T, pages = 1 if is_small(like.ranges) else 4, 3 if is_small(like.table) else 8

    def normal(*shape: int) -> Array:
        return mx.array(random.standard_normal(shape, np.float32))

    stores = []
    for data, scales, biases in like.stores:
        x = normal(pages, 7, 1, formats.width(data, options.form))
        store = formats.Store(x.astype(data.dtype))
        if scales is not None and biases is not None:
            codes, *affine = present(
                formats.encode(mx, x, options.form, x.shape[3] // scales.shape[3])
            )
            store = formats.Store(
                codes, affine[0].astype(scales.dtype), affine[1].astype(biases.dtype)
            )
        stores.append(store)
    k, v = stores
    inputs = attention.Inputs(
        *(
            normal(1, T, 2 if tiles == 1 else 9, like.q.shape[3]).astype(like.q.dtype),
            k.data,
            v.data,
        ),
        *(k.scales, k.biases, v.scales, v.biases),
        mx.array(random.permutation(pages)[None], mx.int32),
        mx.array([[[t + 1, t + 18] for t in range(T)]]),
    )
    expected = online_softmax.directly(mx, inputs, options)
    # On some GPUs, MLX's own matrix product keeps only 11 bits.
    return Trial(call._replace(inputs=inputs, options=options), expected, slack=1e-2)
