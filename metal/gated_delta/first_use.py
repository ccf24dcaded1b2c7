"""The tiny call that checks a gated delta kernel before its first use on a GPU."""

from collections.abc import Hashable

import mlx.core as mx
import numpy as np

from mlxkernels._arrays import Array
from mlxkernels._math.gated_delta import Inputs, Options


def _is_small(x: Array | None) -> bool:
    """MLX passes such an input in another address space, and compiles the kernel again."""
    return x is not None and x.size < 8


def specialisation(inputs: Inputs, options: Options) -> Hashable:
    """Calls that agree on this share their template arguments and signature."""
    dtypes = inputs.q.dtype, inputs.gamma.dtype, inputs.beta.dtype
    small = _is_small(inputs.mask), _is_small(inputs.offsets)
    return dtypes, small, inputs.q.shape[3], inputs.per_key, options.qk_l2norm


def probe(like: Inputs, options: Options) -> tuple[Inputs, Options]:
    """A tiny call of the same specialisation, with a mask, grouped heads and a ragged tail."""
    random, T, Dk = np.random.default_rng(0), 7 if _is_small(like.mask) else 19, like.q.shape[3]
    q, k = random.standard_normal((2, 1, T, 1, Dk))
    gamma = random.uniform(0.8, 1.0, (1, T, 2, Dk) if like.per_key else (1, T, 2))
    values = (
        q,
        k / np.linalg.norm(k, axis=-1, keepdims=True),
        random.standard_normal((1, T, 2, 16)),
        np.log(gamma),
        random.uniform(0.0, 1.0, (1, T, 2)),
        random.standard_normal((1, 2, 16, Dk)),
    )
    arrays = [
        mx.array(value.astype(np.float32)).astype(mx.float32 if x is None else x.dtype)
        for value, x in zip(values, like[:6], strict=True)
    ]
    offsets = mx.array([0, T]) if _is_small(like.offsets) else None
    inputs = Inputs._make([*arrays, mx.array(np.arange(T)[None] != 5), offsets])
    return inputs, options._replace(log_decay=True, scale=0.5)
