"""The steps and the declarations that the layer ops share."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace, Shaped, ShapedT, Spec, dtype_name
from mlxkernels.core.engine import Engine
from mlxkernels.core.kernel import by_definition
from mlxkernels.core.op import AnyOp, InputChecker, Results, RunPart
from mlxkernels.ops.causal_conv1d import declaration as causal_conv1d
from mlxkernels.ops.common.blocks import Blockwise
from mlxkernels.ops.common.sequence import sigmoid

Parts: TypeAlias = Callable[[Namespace, RunPart, Any, Any], Results]

_WITH_SILU = causal_conv1d.Options(silu=True)
_CHUNK = 32  # whole chunks of every recurrence


class Convolution(NamedTuple, Generic[ShapedT]):
    """A depthwise `nn.Conv1d`, and the inputs that it has last seen."""

    weight: ShapedT  # [C, K, 1]
    bias: ShapedT | None
    window: ShapedT | None  # [B, K - 1, C]

    def window_after(self, x: Shaped) -> Spec:
        C, K, _ = self.weight.shape
        return Spec((x.shape[0], K - 1, C), dtype_name(x))


def check_convolution(checker: InputChecker, weight: str) -> None:
    """Its declared layout ends with "K one"."""
    checker.match(weight)
    if checker.sizes["one"] != 1 or checker.sizes["K"] < 1:
        raise checker.value_error(f"{weight} is not that of a depthwise convolution, [C, K, 1].")
    checker.sizes["K-1"] = checker.sizes["K"] - 1


def convolve(run: RunPart, x: Array, conv: Convolution[Array], mask: Array | None) -> Results:
    """The convolution with its SiLU, and the new window."""
    weight = conv.weight.reshape(conv.weight.shape[:2])
    inputs = causal_conv1d.Inputs(x, weight, conv.bias, conv.window, mask)
    return run(causal_conv1d.OP, inputs, _WITH_SILU)


def without_masked(xp: Namespace, x: Array, mask: Array | None) -> Array:
    """`x`, which is [B, T, channels], with zeros in place of whatever masked tokens hold."""
    return x if mask is None else xp.where(mask[..., None], x, 0)


def by_head(x: Array, heads: int) -> Array:
    B, T, width = x.shape
    return x.reshape(B, T, heads, width // heads)


def flat(x: Array) -> Array:
    B, T, heads, size = x.shape
    return x.reshape(B, T, heads * size)


def rms_norm(xp: Namespace, x: Array, weight: Array | None, eps: float) -> Array:
    """Over the last axis."""
    if hasattr(xp, "fast"):
        return xp.fast.rms_norm(x, weight, eps)
    wide = x.astype(xp.float32)
    normed = wide / xp.sqrt((wide * wide).mean(axis=-1, keepdims=True) + eps)
    return (normed if weight is None else normed * weight).astype(x.dtype)


@functools.cache
def elementwise(xp: Namespace, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with `xp` as its first argument. MLX compiles it into one pass over the arrays."""
    bound = functools.partial(function, xp)
    return xp.compile(bound, shapeless=True) if hasattr(xp, "compile") else bound


def logistic(xp: Namespace, x: Array) -> Array:
    wide = x.astype(xp.float32)
    return xp.sigmoid(wide) if hasattr(xp, "sigmoid") else sigmoid(xp, wide)


def gated(xp: Namespace, y: Array, z: Array, is_silu: bool = True) -> Array:
    """y silu(z), or else y sigmoid(z), in the dtype of z."""
    product = y * logistic(xp, z)
    return (product * z if is_silu else product).astype(z.dtype)


def decay_rates(xp: Namespace, A_log: Array) -> Array:
    """The negative rates, in float32, whose logarithms a layer stores."""
    return -xp.exp(A_log.astype(xp.float32))


def made_of(parts: Parts, most_tokens: int = 2**31) -> dict[str, Any]:
    """The fields of an `Op` that follow from its parts. A block has up to `most_tokens`."""

    def block(engine: Engine, inputs: Any, options: Hashable) -> Results:
        def run(op: AnyOp, given: Any, settings: Hashable, stops: object = ()) -> Results:
            if not isinstance(op.array_form, Blockwise):
                return op.definition(engine.xp, given, settings)
            return op.array_form.block(engine, given, settings)

        return parts(engine.xp, run, inputs, options)

    return {
        "parts": parts,
        "array_form": Blockwise(block, lambda engine, _: (_CHUNK, min(engine.block, most_tokens))),
        "definition": lambda xp, inputs, options: parts(xp, by_definition, inputs, options),
    }


# The references below work in float64, on examples: these have every state, no mask and no bias.


def convolution_reference(x: HostArray, conv: Convolution[HostArray]) -> tuple[HostArray, ...]:
    inputs = causal_conv1d.Inputs(x, conv.weight[..., 0], state=conv.window)
    return causal_conv1d.reference(inputs, _WITH_SILU)


def norm_reference(x: HostArray, eps: float) -> HostArray:
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps)


def sigmoid_reference(x: HostArray) -> HostArray:
    return 1 / (1 + np.exp(-x))
