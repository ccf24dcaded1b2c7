"""Mamba's selective scan in array operations, and in float64.

Where a loop's every step is a launch, the chunks of a block run side by side: once from zero, for
what each adds to the state, and once more from their true first states. Both passes are unrolled
elementwise chains, which a compiler can fuse. No array outgrows [B, block, D, N].
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace
from mlxkernels.core.engine import Engine
from mlxkernels.ops.common.mamba import Inputs, Options, drive, output, start, time_step
from mlxkernels.ops.common.sequence import masked, unstack

_CHUNK = 8
_MAX_BLOCK = 64


class _Token(NamedTuple):
    """Any leading axes, and then [D] or [G, N]. A constant B or C is None."""

    dt: Array
    drive: Array
    B: Array | None
    C: Array | None


class _Scan:
    """One step, on states of [rows, D, N]."""

    def __init__(self, xp: Namespace, inputs: Inputs[Array], options: Options) -> None:
        self.xp, self.inputs, self.is_complex = xp, inputs, options.is_complex
        self.times = functools.partial(_complex_product, xp) if self.is_complex else operator.mul
        dt = time_step(xp, inputs, options)
        B, C = (None if x.ndim == 2 else masked(xp, x, inputs.mask) for x in (inputs.B, inputs.C))
        self.tokens = _Token(dt, drive(xp, inputs, dt), B, C)

    def decay(self, dt: Array) -> Array:
        xp, exponent = self.xp, dt[..., None] * self.inputs.A
        if not self.is_complex:
            return xp.exp(exponent)
        real, imaginary = xp.split(exponent, 2, axis=-1)
        size = xp.exp(real)
        return xp.concatenate([size * xp.cos(imaginary), size * xp.sin(imaginary)], axis=-1)

    def advance(self, state: Array, token: _Token) -> Array:
        added = _grouped(token.drive[..., None], token.B, self.inputs.B)
        return self.times(self.decay(token.dt), state) + added

    def step(self, state: Array, token: _Token) -> tuple[Array, Array]:
        state = self.advance(state, token)
        products = _grouped(state, token.C, self.inputs.C)
        if not self.is_complex:
            return state, products.sum(axis=-1)
        real, imaginary = self.xp.split(products, 2, axis=-1)
        return state, 2 * (real - imaginary).sum(axis=-1)

    def by_step(self, size: int) -> list[_Token]:
        """Token i of every chunk of `size`, with the chunks as further rows."""
        columns = [
            [None] * size if x is None else unstack(self.xp, x.reshape(-1, size, *x.shape[2:]), 1)
            for x in self.tokens
        ]
        return list(map(_Token._make, zip(*columns, strict=True)))

    def unrolled(self, state: Array, steps: Sequence[_Token]) -> tuple[Array, Array]:
        outputs = []
        for token in steps:
            state, y = self.step(state, token)
            outputs.append(y)
        y = self.xp.stack(outputs, axis=1).reshape(self.inputs.x.shape)
        return output(self.xp, self.inputs, y), state


def _grouped(x: Array, variable: Array | None, constant: Array) -> Array:
    """x, [rows, D, N or 1], times B or C."""
    if variable is None:
        return x * constant
    rows, G, N = variable.shape
    return (x.reshape(rows, G, -1, x.shape[-1]) * variable[:, :, None]).reshape(rows, -1, N)


def _complex_product(xp: Namespace, x: Array, y: Array) -> Array:
    (a, b), (c, d) = xp.split(x, 2, axis=-1), xp.split(y, 2, axis=-1)
    return xp.concatenate([a * c - b * d, a * d + b * c], axis=-1)


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    scan = _Scan(xp, inputs, options)
    return scan.unrolled(start(xp, inputs), scan.by_step(inputs.x.shape[1]))


def sizes(engine: Engine, inputs: Inputs[Array]) -> tuple[int, int]:
    return 1 if engine.cheap_loops else _CHUNK, min(engine.block, _MAX_BLOCK)


def block(engine: Engine, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    xp, (rows, T, D), state = engine.xp, inputs.x.shape, start(engine.xp, inputs)
    scan = _Scan(xp, inputs, options)
    if engine.cheap_loops:
        tokens = _Token._make(None if x is None else x.swapaxes(0, 1) for x in scan.tokens)
        state, y = engine.scan(scan.step, state, tokens)
        return output(xp, inputs, y.swapaxes(0, 1)), state
    if T <= _CHUNK:
        return scan.unrolled(state, scan.by_step(T))

    steps, count = scan.by_step(_CHUNK), T // _CHUNK
    zeros = xp.zeros((rows * count, *state.shape[1:]), xp.float32)
    added = functools.reduce(scan.advance, steps, zeros).reshape(rows, count, D, -1)
    decays = scan.decay(scan.tokens.dt.reshape(rows, count, _CHUNK, D).sum(axis=2))
    firsts = []
    for decay, gain in zip(unstack(xp, decays, 1), unstack(xp, added, 1), strict=True):
        firsts.append(state)
        state = scan.times(decay, state) + gain
    return scan.unrolled(xp.stack(firsts, axis=1).reshape(zeros.shape), steps)[0], state


def reference(inputs: Inputs[HostArray], options: Options) -> tuple[HostArray, HostArray]:
    x, dt = inputs.x, np.logaddexp(inputs.dt, 0)
    h, y = np.array(inputs.state), np.array(inputs.D) * x
    for t in range(x.shape[1]):
        h *= np.exp(dt[:, t, :, None] * inputs.A)
        h += (dt[:, t] * x[:, t])[..., None] * inputs.B[:, t, None]
        y[:, t] += (h @ inputs.C[:, t, :, None])[..., 0]
    return y, h
