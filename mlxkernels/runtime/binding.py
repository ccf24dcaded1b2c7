"""Turns a chosen kernel into the function that a plan calls."""

import dataclasses
import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlxkernels.core import hardware
from mlxkernels.core.arrays import convert, dtype_in, namespace, present
from mlxkernels.core.jax_arrays import placement
from mlxkernels.core.kernel import AnyKernel, AnySignature, Backend, Run
from mlxkernels.core.op import Results, Role
from mlxkernels.runtime import mlx_autodiff, registry

_CHECKED_BYTES = 2**28  # results of this size are not taken for granted


class Bound(NamedTuple):
    run: Run[Any]
    untraced: Run[Any]  # the same, for a caller who knows that no transformation is under way


def bind(backend: Backend, kernel: AnyKernel, signature: AnySignature, again: Run[Any]) -> Bound:
    """The kernel, with whatever its arrays need around it. `again` plans a related call."""
    if (fills := _fills_if_empty(signature)) is not None:
        bare = _without_work(signature, fills)
        return Bound(bare, bare)
    if signature.kind not in backend.takes:
        converted = dataclasses.replace(signature, kind=backend.takes[0])
        bare = _converting(signature, converted, kernel.bind(converted))
    else:
        bare = kernel.bind(signature)
    if kernel.has_own_rules:
        return Bound(bare, bare)
    bare = _with_memory_check(signature, bare)
    if signature.kind == "mlx":
        equivalent = functools.partial(_in_transformable_ops, signature)
        rules = mlx_autodiff.Rules(bare, equivalent, again)
        return Bound(mlx_autodiff.transformable(signature, rules), bare)
    if signature.traced and kernel.variant == "native":
        bare = jax_autodiff().without_derivative(signature, bare)
    if signature.traced and signature.direction == "forward":
        return Bound(jax_autodiff().differentiable(signature, bare, again), bare)
    return Bound(bare, bare)


def jax_autodiff() -> Any:
    """That module imports JAX, so it is loaded only for JAX arrays."""
    return importlib.import_module("mlxkernels.runtime.jax_autodiff")


def _in_transformable_ops(
    signature: AnySignature, inputs: Any, cotangents: Results = ()
) -> Results:
    form = registry.backend("mlx").transformable
    assert form is not None
    return form(signature)(inputs, cotangents)


def _converting(given: AnySignature, converted: AnySignature, kernel: Run[Any]) -> Run[Any]:
    def run(inputs: Any, cotangents: Results = ()) -> Results:
        results = kernel(given.op.map(inputs, lambda x: convert(x, converted.kind)))
        device = placement(present(inputs))
        return [convert(x, given.kind, device) for x in results]

    return run


def _fills_if_empty(signature: AnySignature) -> Sequence[float] | None:
    op = signature.op
    if op.when_empty is not None:
        return op.when_empty(signature.specs, signature.options)
    if op.first(signature.specs, Role.TOKENS).size:
        return None
    return [0.0] * (len(signature.results) - len(op.states))


def _without_work(signature: AnySignature, fills: Sequence[float]) -> Run[Any]:
    """Constant outputs, and the states as they came. No kernel has to cope with an empty array."""
    op, xp = signature.op, namespace(signature.kind)

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        # A zero that is made from an input stays on that input's device.
        zero = op.first(inputs, Role.TOKENS)[:0].astype(xp.float32).sum()
        values = [*fills, *[0.0] * len(op.states)]
        results = [
            (xp.broadcast_to(zero, spec.shape) + value).astype(dtype_in(xp, spec.dtype))
            for spec, value in zip(signature.results, values, strict=True)
        ]
        for index, name in enumerate(op.states, start=len(fills)):
            if (state := getattr(inputs, name)) is not None:
                results[index] = state * 1  # a copy, since the caller may write to either
        return results

    return run


def _with_memory_check(signature: AnySignature, kernel: Run[Any]) -> Run[Any]:
    """On a CPU, MLX's own ops do not survive an allocation that fails."""
    size = sum(spec.nbytes for spec in signature.results)
    is_abstract = signature.kind == "jax" and signature.traced
    if size < _CHECKED_BYTES or signature.platform != "cpu" or is_abstract:
        return kernel

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        if not hardware.can_allocate(size):
            raise MemoryError(
                f"[{signature.op.name}] The results need {size / 2**30:.1f} GiB, which is more "
                "than this process can allocate."
            )
        return kernel(inputs, cotangents)

    return run
