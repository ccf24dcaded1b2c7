"""Checks a call against its op's declaration, and describes it as a signature."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from mlxkernels.core import hardware, jax_arrays
from mlxkernels.core.arrays import Kind, cast, missing, namespace, present
from mlxkernels.core.checks import COMPLEX, Checker
from mlxkernels.core.kernel import AnySignature, Signature
from mlxkernels.core.op import Casts, InputChecker, Role
from mlxkernels.core.tracing import is_traced
from mlxkernels.runtime.call import AnyCall


class Validated(NamedTuple):
    signature: AnySignature
    # Brings the inputs of such a call into the form of the signature. None if they have it.
    prepare: Callable[[Any], Any] | None


def validate(call: AnyCall) -> Validated:
    """Raises `TypeError` or `ValueError` for a bad input. It reads only the values of offsets."""
    op, check = call.op, Checker(call.title or call.op.name)
    kind = _library(call, check)
    prepare, standard, options = _preparation(call, check, kind, _needed_casts(call, check))
    arrays = present(standard)
    traced = call.traced or (kind == "jax" and is_traced(kind, arrays))
    devices = [x.devices() for x in arrays] if kind == "jax" and not traced else []
    platform = _platform(kind, set[Any]().union(*devices))
    sharded = any(len(own) > 1 for own in devices)
    if kind == "jax" and traced and platform == "cuda":  # XLA would gather a kernel's arrays
        sharded = any(map(jax_arrays.is_spread_by_the_compiler, arrays))
    signature: AnySignature = Signature(
        op,
        op.specs_of(standard),
        options,
        kind,
        platform,
        call.direction,
        traced,
        sharded,
    )
    return Validated(signature, prepare)


def _library(call: AnyCall, check: Checker) -> Kind:
    required, optional = dict[str, object](), dict[str, object]()
    for (name, declared), x in zip(call.op.inputs.items(), call.inputs, strict=True):
        (optional if declared.optional else required)[call.op.argument(name)] = x
    return check.kind(required, optional)


def _needed_casts(call: AnyCall, check: Checker) -> Casts:
    """Checks all shapes and dtypes. Kernels take no float64, and states as they give them back."""
    op, specs = call.op, call.op.specs_of(call.inputs)
    checker = InputChecker(check.op, op.inputs, specs)
    op.check(checker, specs, call.options)
    casts = checker.casts
    checker.match(*op.given(specs, Role.TOKENS, Role.PARAMETER, Role.MEMORY, Role.CONSTANT))
    # The offsets come first, since they decide how many rows a state has.
    checker.match(*op.declared(Role.OFFSETS), *op.declared(Role.MASK), *op.states)

    for name, spec in op.given(specs, *Role).items():
        if spec.dtype == "float64":
            casts[name] = "float32"
    last_results = reversed(op.results(specs, call.options))
    for name, result in zip(reversed(op.states), last_results, strict=False):
        if (spec := getattr(specs, name)) and spec.dtype not in (result.dtype, *COMPLEX):
            casts[name] = result.dtype
    return casts


def _preparation(
    call: AnyCall, check: Checker, kind: Kind, casts: Casts
) -> tuple[Callable[[Any], Any] | None, Any, Any]:
    """The step that prepares such inputs, and these inputs and options after it."""
    op, given_options, xp = call.op, call.options, namespace(kind)

    def convert(inputs: Any) -> tuple[Any, Any]:
        changes = {name: cast(xp, getattr(inputs, name), to) for name, to in casts.items()}
        inputs = op.replace(inputs, changes)
        return (
            op.standardise(xp, inputs, given_options) if op.standardise else (inputs, given_options)
        )

    standard, options = convert(call.inputs)
    must_convert = not all(map(operator.is_, standard, call.inputs))
    packing = [(name, op.argument(name)) for name in op.given(standard, Role.OFFSETS)]
    T = op.first(standard, Role.TOKENS).shape[1]

    def prepare(inputs: Any) -> Any:
        if must_convert:
            inputs = convert(inputs)[0]
        for name, argument in packing:
            offsets = check.offsets(kind, argument, getattr(inputs, name), T)
            inputs = inputs._replace(**{name: offsets})
        return inputs

    as_int32 = op.map(standard, lambda offsets: cast(xp, offsets, "int32"), Role.OFFSETS)
    return prepare if must_convert or packing else None, as_int32, options


def _platform(kind: Kind, jax_devices: set[Any]) -> str:
    if kind == "mlx":
        return hardware.mlx_platform()
    if jax_devices:
        return next((x for x in map(hardware.jax_platform, jax_devices) if x != "cpu"), "cpu")
    return "cpu" if missing("jax") else hardware.jax_platform(hardware.default_jax_device())
