"""Loops and derivatives for the shared array forms, in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mlxkernels.core.engine import Arrays, Engine
from mlxkernels.core.jax_arrays import varying_like


def engine_for(inputs: object, on_cpu: bool) -> Engine:
    """Inside `jax.shard_map`, whatever a loop carries has to vary as `inputs` do."""

    def scan(step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> Any:
        return jax.lax.scan(step, varying_like(carry, inputs), xs, reverse=reverse)

    def fold(first: Any, stop: Any, body: Callable[..., Arrays], running: Arrays) -> Arrays:
        return jax.lax.fori_loop(first, stop, body, varying_like(running, inputs))

    def each(function: Callable[[Any, Arrays], Arrays], count: int) -> Arrays:
        return jax.lax.map(lambda index: function(index, ()), jnp.arange(count))

    def vjp(function: Callable[..., Arrays], primals: Arrays, cotangents: Arrays) -> Arrays:
        primals, cotangents = varying_like((primals, cotangents), primals)
        return jax.vjp(function, *primals)[1](cotangents)

    # A GPU wants large batches of chunks, and a CPU wants temporaries that stay in its caches.
    return Engine(
        *(jnp, scan, fold, each, vjp),
        after=lambda arrays, others: arrays,
        traces_loops=True,
        block=32 if on_cpu else 1024,
        cheap_loops=on_cpu,
    )
