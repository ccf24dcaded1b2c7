"""What holds for the `Inputs` of every op.

`Inputs` is a named tuple of arrays, None if left out. The first is [B, T, ...], and the last three
are `state`, `mask` and `offsets`. Its `shared` names the parameters, which have no batch axis, and
every other field is [B, T, ...]. Its `results` gives the specs of y and the last state.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from mlxkernels._arrays import Array, Namespace, cast, dtype_in
from mlxkernels._math.sequence import pad_tokens

Inputs: TypeAlias = Any


def sequences(inputs: Inputs) -> int:
    """The rows of the state."""
    return inputs[0].shape[0] if inputs.offsets is None else inputs.offsets.shape[0] - 1


def mean_length(inputs: Inputs) -> int:
    B, T = inputs[0].shape[:2]
    return B * T // max(sequences(inputs), 1)


def operands(inputs: Inputs) -> dict[str, Array]:
    """The floats that were given, less the state. Gradients come in this order, and then its."""
    return {n: x for n, x in zip(inputs._fields[:-3], inputs, strict=False) if x is not None}


def per_token(inputs: Inputs) -> dict[str, Array]:
    return {name: x for name, x in operands(inputs).items() if name not in inputs.shared}


def map_tokens(inputs: Inputs, function: Callable[[Array], Array]) -> Inputs:
    """Applies `function` to all that is [B, T, ...], the mask included."""
    changed = {name: function(x) for name, x in per_token(inputs).items()}
    return inputs._replace(**changed, mask=None if inputs.mask is None else function(inputs.mask))


def extend(xp: Namespace, inputs: Inputs, length: int) -> Inputs:
    """The same call with masked tokens appended up to `length`."""
    B, T = inputs[0].shape[:2]
    if length == T:
        return inputs
    if inputs.mask is None:
        inputs = inputs._replace(mask=xp.ones((B, T), xp.bool_))
    if inputs.offsets is not None:
        offsets = xp.concatenate([inputs.offsets[:-1], xp.full(1, length, xp.int32)])
        inputs = inputs._replace(offsets=offsets)
    return map_tokens(inputs, lambda x: pad_tokens(xp, x, length))


def first_state(xp: Namespace, inputs: Inputs) -> Array:
    """In float32."""
    if inputs.state is None:
        return xp.zeros(inputs.results[1].shape, xp.float32)
    return cast(xp, inputs.state, "float32")


def without_tokens(xp: Namespace, inputs: Inputs) -> tuple[Array, Array]:
    """The results when B or T is zero."""
    zero = inputs[0].astype(xp.float32).sum()  # zeros made from an input stay on its device
    y, state = (
        (xp.broadcast_to(zero, spec.shape) * 1).astype(dtype_in(xp, spec.dtype))
        for spec in inputs.results
    )
    return y, state if inputs.state is None else inputs.state * 1  # the caller may write to either
