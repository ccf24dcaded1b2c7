"""What each gated delta kernel takes, and when it is the best one."""

from collections.abc import Hashable

import mlx.core as mx
import numpy as np

from mlxkernels._arrays import dtype_name
from mlxkernels._math.gated_delta import Inputs, Options

VARIANTS = ("nax", "simdgroup", "sequential")  # the order of stepping down

_MAX_HEAD_SIZE = 256
_MAX_COUNT = 2**31 - 64  # tokens, heads and rows are counted in an int; offsets are 64-bit
_MIN_CHUNKED_TOKENS = 32


def refusal(variant: str, inputs: Inputs) -> str | None:
    """Why this kernel cannot take these inputs, or None."""
    B, T, _, Hv, Dk, Dv = inputs.sizes
    if Dk > _MAX_HEAD_SIZE:
        return f"the Metal kernels take Dk up to {_MAX_HEAD_SIZE}, not {Dk}"
    if max(T, B * Hv, Dv) > _MAX_COUNT:
        return f"the Metal kernels take T, B * Hv and Dv up to {_MAX_COUNT}"
    if variant != "sequential" and (Dk % 16 or Dv % 16):
        return f"the {variant} kernel needs Dk and Dv to be multiples of 16, not {Dk} and {Dv}"
    return None


def preferred(inputs: Inputs) -> tuple[str, str]:
    if inputs.q.shape[1] < _MIN_CHUNKED_TOKENS:
        return "sequential", f"under {_MIN_CHUNKED_TOKENS} tokens, one launch serves best"
    if inputs.per_key:
        return "sequential", "per-key decay needs no scratch token by token"
    if dtype_name(inputs.q) == "float32":
        return "simdgroup", "a long float32 call, which nax would cut to 11 bits"
    return "nax", "a long 16-bit call"


def specialisation(inputs: Inputs, options: Options) -> Hashable:
    """Calls that agree on this share their template arguments and element types."""
    state = mx.float32 if inputs.state is None else inputs.state.dtype
    dtypes = inputs.q.dtype, inputs.gamma.dtype, inputs.beta.dtype, state
    return dtypes, inputs.q.shape[3], inputs.per_key, options.qk_l2norm


def probe(like: Inputs, options: Options) -> tuple[Inputs, Options]:
    """A tiny call of the same specialisation, with a mask, grouped heads and a ragged tail."""
    random, T, Dk = np.random.default_rng(0), 19, like.q.shape[3]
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
    inputs = Inputs._make([*arrays, mx.array(np.arange(T)[None] != 5)])
    return inputs, options._replace(log_decay=True, scale=0.5)
