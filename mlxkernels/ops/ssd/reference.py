"""Mamba-2's scan, SSD, in array operations, and in float64.

For a chunk, with S the state before it, U = dt X, and D(s,t) the decay after token s through t:

    Y = D(0,t) C S^T + (D(s,t) C B^T) U        S <- S D(0,end) + (D(s,end) U)^T B

Heads are laid out as [B * G, R], so that a group's B and C serve its R heads in one product.
"""

import numpy as np

from mlxkernels.core.arrays import Array, HostArray, Namespace
from mlxkernels.core.engine import Engine
from mlxkernels.ops.common.blocks import is_finite
from mlxkernels.ops.common.mamba import Inputs, Options, drive, output, start, time_step
from mlxkernels.ops.common.sequence import masked

_CHUNK = 32


def definition(xp: Namespace, inputs: Inputs[Array], options: Options) -> tuple[Array, Array]:
    """The definition, unrolled. It has no matrix product, so no device lowers its precision."""
    (rows, T, H, P), (G, N) = inputs.x.shape, inputs.B.shape[2:]
    dt = time_step(xp, inputs, options)
    decay, u = xp.exp(dt * inputs.A), drive(xp, inputs, dt)
    B, C = (masked(xp, x, inputs.mask) for x in (inputs.B, inputs.C))
    state, outputs = start(xp, inputs), []
    for t in range(T):
        state = (state * decay[:, t, :, None, None]).reshape(rows, G, -1, N)
        state = state + u[:, t].reshape(rows, G, -1, 1) * B[:, t, :, None]
        outputs.append((state * C[:, t, :, None]).sum(axis=-1))
        state = state.reshape(rows, H, P, N)
    return output(xp, inputs, xp.stack(outputs, axis=1).reshape(inputs.x.shape)), state


def sizes(engine: Engine, inputs: Inputs[Array]) -> tuple[int, int]:
    return _CHUNK, engine.block


def block(
    engine: Engine, inputs: Inputs[Array], options: Options, contain_nan: bool = True
) -> tuple[Array, Array]:
    """With `contain_nan`, a NaN or an infinity spoils its head only from its own token on."""
    xp, (rows, T, H, P), (G, N) = engine.xp, inputs.x.shape, inputs.B.shape[2:]
    if T == 1:
        return definition(xp, inputs, options)
    size, R = min(T, _CHUNK), H // G
    count = T // size

    def split(x: Array) -> Array:
        """[B, T, heads or groups, ...] to [chunks * B * G, R or 1, size, channels]"""
        heads = x.shape[2]
        by_chunk = x.reshape(rows, count, size, heads, -1).transpose(1, 0, 3, 2, 4)
        return by_chunk.reshape(count * rows * G, heads // G, size, -1)

    dt = time_step(xp, inputs, options)
    logs, u = split(dt * inputs.A), split(drive(xp, inputs, dt))
    B, C = (split(masked(xp, x, inputs.mask)) for x in (inputs.B, inputs.C))
    if contain_nan:
        # The zeros of a triangular matrix do not keep a NaN in U from earlier tokens. So it moves
        # to the token's decay, which reaches only this and later tokens, and the state.
        is_sound = is_finite(xp, u.sum(axis=-1, keepdims=True))
        logs, u = xp.where(is_sound, logs, np.nan), xp.where(is_sound, u, 0.0)

    # Each pair sums its own logarithms. Differences of one running sum would cancel.
    t, s = np.indices((size, size))
    between = xp.exp(xp.cumsum(xp.where(xp.array(t > s), logs, 0.0), axis=2))
    before, after = xp.exp(xp.cumsum(logs, axis=2)), between[:, :, -1, :, None]
    y = xp.where(xp.array(t >= s), between * (C @ B.swapaxes(-1, -2)), 0.0) @ u

    def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        written, B, C, whole = chunk
        added = (written.reshape(-1, R * P, size) @ B).reshape(state.shape)
        return state * whole + added, state.reshape(-1, R * P, N) @ C.swapaxes(-1, -2)

    chunks = (u * after).swapaxes(-1, -2), B[:, 0], C[:, 0], before[:, :, -1:]
    state, read = engine.scan(
        advance,
        start(xp, inputs).reshape(rows * G, R, P, N),
        tuple(x.reshape(count, -1, *x.shape[1:]) for x in chunks),
    )
    y = y + before * read.reshape(-1, R, P, size).swapaxes(-1, -2)
    y = y.reshape(count, rows, H, size, P).transpose(1, 0, 3, 2, 4).reshape(inputs.x.shape)
    return output(xp, inputs, y), state.reshape(rows, H, P, N)


def reference(inputs: Inputs[HostArray], options: Options) -> tuple[HostArray, HostArray]:
    x, A, dt = inputs.x, inputs.A, np.logaddexp(inputs.dt, 0)
    S, y = np.array(inputs.state), np.array(inputs.D)[:, None] * x
    for t in range(x.shape[1]):
        B, C = (np.repeat(P[:, t], len(A) // P.shape[2], axis=1) for P in (inputs.B, inputs.C))
        S *= np.exp(dt[:, t] * A)[..., None, None]
        S += (dt[:, t, :, None] * x[:, t])[..., None] * B[:, :, None]
        y[:, t] += (S @ C[..., None])[..., 0]
    return y, S
