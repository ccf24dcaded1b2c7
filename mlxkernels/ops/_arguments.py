"""The steps from an op's arguments to a `Call` that every op takes."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from mlxkernels import _arrays, _dispatch
from mlxkernels._call import Call, Request
from mlxkernels._math.inputs import Inputs
from mlxkernels._validate import Checker

# Checks an `Inputs` of specs. Returns the dtype that an input must first take, if any.
Signature: TypeAlias = Callable[[Inputs], dict[str, str]]

_PUBLIC_NAMES = {"state": "initial_state", "offsets": "cu_seqlens"}


def call(
    check: Checker,
    module: str,
    signature: Signature,
    inputs: Inputs,
    required: int,
    options: Any,
    states_at: object,
    backend: object,
    variant: Request | None = None,
) -> Call:
    """The first `required` inputs may not be None."""
    kind = _arrays.kind_of(inputs[0])
    if kind is None or any(
        _arrays.kind_of(x) != kind for i, x in enumerate(inputs) if x is not None or i < required
    ):
        named = [(_PUBLIC_NAMES.get(name, name), x) for name, x in inputs._asdict().items()]
        kind = check.kind(dict(named[:required]), dict(named[required:]))
    if casts := _remembered(signature, inputs._make(map(_arrays.spec_of, inputs))):
        xp = _arrays.namespace(kind)
        inputs = inputs._replace(
            **{name: _arrays.cast(xp, getattr(inputs, name), to) for name, to in casts.items()}
        )
    if inputs.offsets is not None:
        inputs = inputs._replace(offsets=check.offsets(kind, inputs.offsets, inputs[0].shape[1]))
    request = _dispatch.backend_request(check, backend)
    stops = None if states_at is None else check.positions(states_at, inputs[0].shape[1])
    return Call(check.op, module, kind, inputs, options, request, variant, (), stops)


@functools.lru_cache(maxsize=512)  # decoding repeats a few signatures, where microseconds count
def _remembered(signature: Signature, specs: Inputs) -> dict[str, str]:
    return signature(specs)
