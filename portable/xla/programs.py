"""An op as a JAX program. Its platform is settled only when the program is lowered."""

import dataclasses
import functools
from typing import Any

import jax

from mlxkernels.core.arrays import convert, evaluate_for, namespace, present
from mlxkernels.core.jax_arrays import varying_like
from mlxkernels.core.kernel import AnyKernel, AnySignature, Run, Signature
from mlxkernels.core.op import AnyOp, Results, Role
from mlxkernels.ops.common.sequence import pad_tokens
from mlxkernels.portable.cpu.library import Binding
from mlxkernels.portable.cpu.native import Native
from mlxkernels.portable.xla.engine import engine_for


@functools.partial(jax.jit, static_argnames=("op", "options", "native"))
def _program(
    inputs: Any,
    cotangents: Results,
    op: AnyOp,
    options: Any,
    native: tuple[Native[Any, Any, Any], Binding] | None = None,
) -> Results:
    """The array form, or on a CPU the C++ kernel if one is given."""

    def in_xla(on_cpu: bool, inputs: Any, cotangents: Results) -> Results:
        engine = engine_for(inputs, on_cpu)
        with jax.default_matmul_precision("highest"):  # CUDA would round operands to TF32
            return tuple(op.array_form(engine, op, inputs, options, cotangents))

    def on_a_cpu(inputs: Any, cotangents: Results) -> Results:
        if native is None:
            return in_xla(True, inputs, cotangents)
        kernel, binding = native
        signature = Signature(op, op.specs_of(inputs), options, "jax", "cpu", kernel.direction)
        return tuple(kernel.bind(binding, signature)(inputs, cotangents))

    inputs = varying_like(inputs, inputs)
    elsewhere = functools.partial(in_xla, False)
    return jax.lax.platform_dependent(inputs, tuple(cotangents), cpu=on_a_cpu, default=elsewhere)


def bind_traced(
    signature: AnySignature, native: tuple[Native[Any, Any, Any], Binding] | None = None
) -> Run[Any]:
    def run(inputs: Any, cotangents: Results = ()) -> Results:
        return _program(inputs, tuple(cotangents), signature.op, signature.options, native)

    return run


@functools.partial(jax.jit, static_argnames=("signature", "row", "platform"))
def _cuda_program(
    inputs: Any, cotangents: Results, signature: AnySignature, row: AnyKernel, platform: str
) -> Results:
    """The array form takes the kernel's place elsewhere, and in a derivative of a gradient."""
    kernel, in_xla = row.bind(signature), bind_traced(signature)

    def on_the_gpu(inputs: Any, cotangents: Results) -> Results:
        return tuple(kernel(varying_like(inputs, inputs), cotangents))

    @jax.custom_jvp
    def anywhere(inputs: Any, cotangents: Results) -> Results:
        branches = {platform: on_the_gpu, "default": in_xla}
        return jax.lax.platform_dependent(inputs, cotangents, **branches)

    anywhere.defjvp(functools.partial(jax.jvp, in_xla))
    return anywhere(inputs, cotangents)


def bind_cuda(signature: AnySignature, row: AnyKernel, platform: str) -> Run[Any]:
    """A CUDA kernel and the steps around it as one program, for JAX or NumPy arrays."""
    for_jax = dataclasses.replace(signature, kind="jax")

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        results = _cuda_program(inputs, tuple(cotangents), for_jax, row, platform)
        return [convert(x, signature.kind) for x in results]

    return run


def bind(signature: AnySignature) -> Run[Any]:
    """The array form in XLA, for arrays of any library."""
    if signature.kind == "jax" and signature.traced:
        return bind_traced(signature)
    op, kind, program = signature.op, signature.kind, bind_traced(signature)
    device = None
    if kind == "mlx":
        device = jax.local_devices(backend="cuda" if signature.platform == "cuda" else "cpu")[0]

    def through_jax(inputs: Any, cotangents: Results = ()) -> Results:
        if kind == "mlx":
            evaluate_for("JAX", [*present(inputs), *cotangents])
        moved = op.map(inputs, lambda x: convert(x, "jax", device))
        results = program(moved, [convert(x, "jax", device) for x in cotangents])
        return [convert(x, kind) for x in results]

    can_pad = op.states and op.declared(Role.MASK)
    return _padded(signature, through_jax) if can_pad else through_jax


def _bucket(length: int) -> int:
    """A length to pad to, so that XLA compiles four programs for each doubling, at most."""
    unit = max(32, 1 << max(0, (length - 1).bit_length() - 3))
    return length if length == 1 else -(-length // unit) * unit


def _padded(signature: AnySignature, program: Run[Any]) -> Run[Any]:
    """Appends masked tokens up to a common length, and cuts them off the results."""
    op, specs, xp = signature.op, signature.specs, namespace(signature.kind)
    B, T = op.first(specs, Role.TOKENS).shape[:2]
    length, outputs = _bucket(T), len(signature.results) - len(op.states)
    if length == T:
        return program
    by_token = signature.by_token

    def run(inputs: Any, cotangents: Results = ()) -> Results:
        changes = {}
        if not op.given(inputs, Role.MASK):
            changes = dict.fromkeys(op.declared(Role.MASK), xp.ones((B, T), xp.bool_))
        for name, offsets in op.given(inputs, Role.OFFSETS).items():
            changes[name] = xp.concatenate([offsets[:-1], xp.full(1, length, xp.int32)])
        pad = functools.partial(pad_tokens, xp, length=length)
        longer = op.map(op.replace(inputs, changes), pad, Role.TOKENS, Role.MASK)
        results = program(longer, [*map(pad, cotangents[:outputs]), *cotangents[outputs:]])
        return [x[:, :T] if cut else x for x, cut in zip(results, by_token, strict=True)]

    return run
