"""An append's arithmetic as XLA runs it. A cache is never traced, so the C++ is called directly."""

import functools

import jax
import jax.numpy as jnp

from mlxkernels._arrays import Array
from mlxkernels._math import encode


@functools.partial(jax.jit, static_argnums=(1, 2))
def forward(inputs: encode.Inputs, options: encode.Options, with_native: bool) -> tuple[Array, ...]:
    return encode.directly(jnp, inputs, options)
