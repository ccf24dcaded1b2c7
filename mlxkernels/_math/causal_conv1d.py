"""The causal convolution in array operations."""

from typing import NamedTuple

from mlxkernels._arrays import Array, Namespace, Spec, dtype_name
from mlxkernels._math.blocks import Engine
from mlxkernels._math.inputs import first_state, sequences
from mlxkernels._math.sequence import masked, silu


class Inputs(NamedTuple):
    x: Array
    weight: Array
    bias: Array | None
    state: Array | None  # in the dtype of x
    mask: Array | None
    offsets: Array | None

    @property
    def shared(self) -> tuple[str, ...]:
        return "weight", "bias"

    @property
    def results(self) -> tuple[Spec, Spec]:
        (C, K), dtype = self.weight.shape, dtype_name(self.x)
        return Spec(self.x.shape, dtype), Spec((sequences(self), K - 1, C), dtype)


class Options(NamedTuple):
    silu: bool


def parameter_gradients(inputs: Inputs, parts: Array) -> list[Array]:
    """Of the weight and any bias, from a kernel's shares: [any, K + 1, C], with the bias last."""
    total, bias = parts.sum(axis=0), inputs.bias
    d_weight = total[:-1].T.astype(inputs.weight.dtype)
    return [d_weight] if bias is None else [d_weight, total[-1].astype(bias.dtype)]


def stepwise(xp: Namespace, inputs: Inputs, options: Options) -> tuple[Array, Array]:
    y, state = _convolve(xp, inputs, options)
    return y, state.astype(y.dtype)


def sizes(engine: Engine, inputs: Inputs) -> tuple[int, int]:
    return 1 if inputs.offsets is None else 32, engine.block


def block(engine: Engine, inputs: Inputs, options: Options) -> tuple[Array, Array]:
    return _convolve(engine.xp, inputs, options)


def _convolve(xp: Namespace, inputs: Inputs, options: Options) -> tuple[Array, Array]:
    """A masked token is not a zero: the others close up, and are put back afterwards."""
    mask, T, K = inputs.mask, inputs.x.shape[1], inputs.weight.shape[1]
    x = masked(xp, inputs.x, mask)
    if mask is not None:
        order = xp.argsort(xp.arange(T) + xp.where(mask, 0, T), axis=1)
        x = xp.take_along_axis(x, order[..., None], axis=1)
    window = xp.concatenate([first_state(xp, inputs), x], axis=1)
    y = sum(window[:, k : k + T] * inputs.weight[:, k] for k in range(K))
    if mask is not None:
        y = masked(xp, xp.take_along_axis(y, xp.argsort(order, axis=1)[..., None], axis=1), mask)
    if inputs.bias is not None:
        y = y + inputs.bias
    y = masked(xp, silu(xp, y) if options.silu else y, mask).astype(inputs.x.dtype)
    if mask is None or K == 1:
        return y, window[:, T:] * 1  # a slice alone would keep the window alive
    last = mask.sum(axis=1, keepdims=True) + xp.arange(K - 1)
    return y, xp.take_along_axis(window, last[..., None], axis=1)
