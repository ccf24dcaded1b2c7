"""An op as XLA runs it. The platform is settled only when a program is lowered."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mlxkernels._arrays import Array
from mlxkernels._call import load
from mlxkernels._math import blocks
from mlxkernels._math.blocks import Engine
from mlxkernels._math.inputs import operands
from mlxkernels.portable.cpu import native
from mlxkernels.portable.sharding import varying_like


def _scan(step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> Any:
    return jax.lax.scan(step, varying_like(carry, xs), xs, reverse=reverse)


def _vjp(function: Callable[..., Any], primals: Sequence[Array], cotangents: Any) -> Any:
    primals, cotangents = varying_like((primals, cotangents), primals)
    return jax.vjp(function, *primals)[1](cotangents)


# A GPU wants large batches of chunks, and a CPU wants temporaries that stay in its caches.
GPU = Engine(jnp, _scan, _vjp, after=lambda arrays, _: arrays, block=1024)
CPU = GPU._replace(block=32, cheap_loops=True)


def _on_any_platform(
    inputs: Any, module: str, options: Any, with_native: bool, cotangents: Sequence[Array] = ()
) -> tuple[Array, ...]:
    def in_xla(engine: Engine, inputs: Any, cotangents: Sequence[Array]) -> tuple[Array, ...]:
        # CUDA would otherwise round float32 operands to TF32.
        with jax.default_matmul_precision("highest"):
            return blocks.run(engine, load(f"_math.{module}"), inputs, options, cotangents)

    def in_cpp(inputs: Any, cotangents: Sequence[Array]) -> tuple[Array, ...]:
        return load(f"portable.cpu.{module}").run("jax", inputs, options, cotangents, traced=True)

    cpu = in_cpp if with_native else functools.partial(in_xla, CPU)
    elsewhere = functools.partial(in_xla, GPU)
    return jax.lax.platform_dependent(inputs, cotangents, cpu=cpu, default=elsewhere)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _differentiable(inputs: Any, module: str, options: Any, with_native: bool) -> tuple[Array, ...]:
    return _on_any_platform(inputs, module, options, with_native)


def _keep_inputs(inputs: Any, *static: Any) -> tuple[tuple[Array, ...], Any]:
    return _on_any_platform(inputs, *static), inputs


def _gradients(
    module: str, options: Any, with_native: bool, inputs: Any, cotangents: Sequence[Array]
) -> tuple[Any]:
    with_native = with_native and native.is_ready(f"{module}_backward", traced=True)
    gradients = backward(inputs, module, options, with_native, cotangents)
    named = dict(zip([*operands(inputs), "state"], gradients, strict=True))
    return (inputs._make(None if x is None else named.get(n) for n, x in inputs._asdict().items()),)


_differentiable.defvjp(_keep_inputs, _gradients)

forward = jax.jit(_differentiable, static_argnums=(1, 2, 3))
backward = jax.jit(_on_any_platform, static_argnums=(1, 2, 3))
