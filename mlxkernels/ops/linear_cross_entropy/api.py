"""The loss of a language model's head, without all of its logits."""

import math

from mlxkernels.core.arrays import Array, ArrayT, Kind, cast, dtype_name, namespace, to_numpy
from mlxkernels.core.checks import ACTIVATIONS, INTEGERS, Checker
from mlxkernels.core.tracing import is_traced
from mlxkernels.ops.linear import declaration as linear
from mlxkernels.ops.linear.api import layout_of
from mlxkernels.ops.linear_cross_entropy import gradients as head_gradients
from mlxkernels.ops.linear_cross_entropy.blocks import TITLE, Head, Settings
from mlxkernels.runtime.call import Call
from mlxkernels.runtime.selection import backend_request
from mlxkernels.runtime.validation import validate

_CHECK = Checker(TITLE)


def linear_cross_entropy(
    hidden: ArrayT,
    weight: ArrayT,
    targets: ArrayT,
    scales: ArrayT | None = None,
    biases: ArrayT | None = None,
    *,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    backend: str | None = None,
) -> ArrayT:
    """Each token's cross-entropy under the logits `mk.linear(hidden, weight, scales, biases)`.

    Takes MLX, JAX or NumPy arrays and returns the same kind. It holds one block of the logits at a
    time, forward and backward.

    Args:
        hidden: `[..., D]`, in float32, float16 or bfloat16.
        weight: `[V, D]` floats, or what `mx.quantize` made of them.
        targets: `[...]` integers below V. A negative one has no loss and no gradient.
        scales, biases, group_size, bits, mode, backend: As for `mk.linear`.

    Returns:
        `[...]` in float32. It can be differentiated once, in reverse mode, by every float argument.

    Raises:
        TypeError, ValueError: An argument is malformed. A traced target cannot be read, so one
            that is too large gives NaN instead.
        UnsupportedError: The named back end cannot run this call.
    """
    layout = layout_of(_CHECK, scales, biases, group_size, bits, mode)
    required = {"hidden": hidden, "weight": weight, "targets": targets}
    kind = _CHECK.kind(required, {"scales": scales, "biases": biases})
    _check_tokens(hidden, targets)
    backend_request(_CHECK, backend)
    xp, tokens = namespace(kind), math.prod(targets.shape)
    x, head = hidden.reshape(1, tokens, hidden.shape[-1]), Head(weight, scales, biases)
    _check_head(x, head, linear.Options(layout))
    words = len(weight)
    _check_targets(kind, targets, words)
    if not tokens:
        return xp.zeros(targets.shape, xp.float32)

    if dtype_name(weight) == "float64":
        head = head._replace(weight=cast(xp, weight, "float32"))
    given = targets.reshape(1, tokens)
    if dtype_name(given) not in ("int64", "uint64", "uint32"):
        given = cast(xp, given, "int32")  # in which the number of words fits
    is_counted = given >= 0
    # A token that does not count may hold anything, NaN included.
    x = xp.where(is_counted[..., None], x, xp.zeros((), x.dtype))
    settings = Settings(kind, layout, backend)
    loss = head_gradients.loss(settings, x, cast(xp, xp.clip(given, 0, words - 1), "int32"), head)
    loss = xp.where(given < words, xp.where(is_counted, loss, 0.0), math.nan)
    return loss.reshape(targets.shape)


def _check_tokens(hidden: Array, targets: Array) -> None:
    if hidden.ndim == 0 or targets.shape != hidden.shape[:-1]:
        found = f"hidden has shape {hidden.shape} and targets {targets.shape}"
        raise _CHECK.value_error(f"{found}; expected [..., D] and [...].")
    _CHECK.dtype("hidden", hidden, ACTIVATIONS)
    _CHECK.dtype("targets", targets, INTEGERS)


def _check_head(x: Array, head: Head, options: linear.Options) -> None:
    if "float" in dtype_name(head.weight) and head.weight.shape[1:] != x.shape[2:]:
        expected = f"expected [V, D={x.shape[2]}]"
        raise _CHECK.value_error(f"weight has shape {head.weight.shape}; {expected}.")
    validate(Call(linear.OP, linear.Inputs(x, *head), options, title=TITLE))


def _check_targets(kind: Kind, targets: Array, words: int) -> None:
    if is_traced(kind, [targets]):
        return
    if (largest := to_numpy(targets).max(initial=0)) >= words:
        raise _CHECK.value_error(f"a target is {largest}; the head has only {words} words.")
