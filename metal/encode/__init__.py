"""The Metal kernel of an append, and its first-use check."""

from collections.abc import Hashable, Sequence

import mlx.core as mx
import numpy as np

from mlxkernels._arrays import Array, dtype_name
from mlxkernels._call import Call
from mlxkernels._math import encode, formats
from mlxkernels.metal.first_use import Trial, is_small


def specialisation(call: Call) -> Hashable:
    k, v, _ = call.inputs
    return dtype_name(k), dtype_name(v), k.shape[3], call.options, tuple(map(is_small, call.inputs))


def trial(call: Call) -> Trial:
    random, form = np.random.default_rng(0), call.options.form
    T = 1 if any(map(is_small, call.inputs)) else 8

    def noise(like: Array | None) -> Array | None:
        return (
            like
            if like is None
            else mx.array(random.standard_normal((1, T, *like.shape[2:])), like.dtype)
        )

    def read(results: Sequence[Array]) -> Sequence[Array]:
        half = len(results) // 2
        return [
            formats.decode(mx, formats.Store(*x), form) for x in (results[:half], results[half:])
        ]

    inputs = encode.Inputs._make(map(noise, call.inputs))
    expected = read(encode.directly(mx, inputs, call.options))
    # A value on the edge between two codes may take either.
    return Trial(call._replace(inputs=inputs), expected, 5e-2 if form.bits else 1e-2, read)
