"""The causal convolution in array operations, and in float64."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace
from mlxkernels.core.engine import Engine
from mlxkernels.ops.common.sequence import first_state, masked, silu

if TYPE_CHECKING:
    from mlxkernels.ops.causal_conv1d.declaration import Inputs, Options


def parameter_gradients(inputs: Inputs[Array], parts: Array) -> list[Array]:
    """Sums a kernel's shares, [any, K + 1, C], into the gradients of the weight and any bias."""
    total, bias = parts.sum(axis=0), inputs.bias
    d_weight = total[:-1].T.astype(inputs.weight.dtype)
    return [d_weight] if bias is None else [d_weight, total[-1].astype(bias.dtype)]


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    y, state = _convolve(xp, inputs, options)
    return y, state.astype(y.dtype)


def sizes(engine: Engine, inputs: Inputs[Array]) -> tuple[int, int]:
    return 1 if inputs.offsets is None else 32, engine.block


def block(engine: Engine, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    return _convolve(engine.xp, inputs, options)


def _convolve(xp: Namespace, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    """A masked token is not a zero: the others close up, and are put back afterwards."""
    mask, T, K = inputs.mask, inputs.x.shape[1], inputs.weight.shape[1]
    x = masked(xp, inputs.x, mask)
    if mask is not None:
        order = xp.argsort(xp.arange(T) + xp.where(mask, 0, T), axis=1)
        x = xp.take_along_axis(x, order[..., None], axis=1)
    window = xp.concatenate([first_state(xp, inputs.state, inputs.results[1].shape), x], axis=1)
    y = window[:, :T] * inputs.weight[:, 0]
    for k in range(1, K):
        y = y + window[:, k : k + T] * inputs.weight[:, k]
    if mask is not None:
        y = masked(xp, xp.take_along_axis(y, xp.argsort(order, axis=1)[..., None], axis=1), mask)
    if inputs.bias is not None:
        y = y + inputs.bias
    y = masked(xp, silu(xp, y) if options.silu else y, mask).astype(inputs.x.dtype)
    if mask is None or K == 1:
        return y, window[:, T:] * 1  # a slice alone would keep the window alive
    last = mask.sum(axis=1, keepdims=True) + xp.arange(K - 1)
    return y, xp.take_along_axis(window, last[..., None], axis=1)


def reference(inputs: Inputs[HostArray], options: Options) -> tuple[HostArray, HostArray]:
    T, window = inputs.x.shape[1], np.concatenate([np.array(inputs.state), inputs.x], axis=1)
    y = np.zeros(inputs.x.shape)
    for k, tap in enumerate(inputs.weight.T):
        y += window[:, k : k + T] * tap
    return y / (1 + np.exp(-y)) if options.silu else y, window[:, T:]
