"""Attention as XLA runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mlxkernels._arrays import Array
from mlxkernels._math import online_softmax
from mlxkernels._math.attention import Inputs, Options
from mlxkernels.portable.cpu import attention as cpu
from mlxkernels.portable.sharding import varying_like


def _each(function: Callable[[Array], Sequence[Array]], count: int) -> Sequence[Array]:
    return jax.lax.map(function, jnp.arange(count))


def _in_xla(
    inputs: Inputs, options: Options, cotangents: Sequence[Array] = ()
) -> tuple[Array, ...]:
    def fold(first: Array, stop: Array, body: Callable[..., Any], start: Any) -> Any:
        return jax.lax.fori_loop(first, stop, body, varying_like(start, inputs))

    loops = online_softmax.Loops(jnp, _each, fold, lambda arrays, _: arrays, lambda x: (jnp, x))
    with jax.default_matmul_precision("highest"):  # CUDA would otherwise round operands to TF32
        return online_softmax.run(loops, inputs, options, cotangents)


def _on_any_platform(inputs: Inputs, options: Options, with_native: bool) -> tuple[Array, ...]:
    if not with_native:
        return _in_xla(inputs, options)
    return jax.lax.platform_dependent(
        inputs,
        cpu=lambda inputs: cpu.run("jax", inputs, options, (), traced=True),
        default=functools.partial(_in_xla, options=options),
    )


def _gradients(
    options: Options, _: bool, inputs: Inputs, cotangents: Sequence[Array]
) -> tuple[Any]:
    return (
        Inputs._make([*backward(inputs, options, False, cotangents), *[None] * (len(inputs) - 3)]),
    )


_differentiable = jax.custom_vjp(_on_any_platform, nondiff_argnums=(1, 2))
_differentiable.defvjp(lambda inputs, *rest: (_on_any_platform(inputs, *rest), inputs), _gradients)

forward = jax.jit(_differentiable, static_argnums=(1, 2))


@functools.partial(jax.jit, static_argnums=(1, 2))
def backward(inputs: Inputs, options: Options, _: bool, cotangents: Sequence[Array]) -> Any:
    return _in_xla(inputs, options, cotangents)
