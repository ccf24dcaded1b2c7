"""Moving test data between NumPy and the array libraries, without the product's own converters."""

import jax
import jax.numpy as jnp
import ml_dtypes
import mlx.core as mx
import numpy as np

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TYPES = {"numpy": np.ndarray, "jax": jax.Array, "mlx": mx.array}


def to_library(x, kind):
    if not isinstance(x, np.ndarray) or kind == "numpy":
        return x
    if kind == "jax":
        return jnp.asarray(x)
    if x.dtype == ml_dtypes.bfloat16:
        return mx.array(x.astype(np.float32)).astype(mx.bfloat16)
    return mx.array(x)


def to_numpy(x):
    if isinstance(x, mx.array) and x.dtype == mx.bfloat16:
        return np.array(x.astype(mx.float32)).astype(ml_dtypes.bfloat16)
    return np.array(x)


def all_to(kind, arguments):
    return {name: to_library(x, kind) for name, x in arguments.items()}
