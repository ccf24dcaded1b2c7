"""The gated delta rule in array operations.

Heads are laid out as [B * Hk, G], so that a key head broadcasts over its G value heads. Ranks stay
low on purpose: jaxlib 0.10.2 can crash on a CPU in products and sums of seven axes or so.

For a chunk of C tokens, with S the state before it and D(s,t) the decay after token s through t:

    A[t,s] = beta_t k_t . D(s,t) k_s  (s < t)        P[t,s] = q_t . D(s,t) k_s  (s <= t)
    U = (I + A)^-1 beta (V - (D(0,t) K) S^T)
    Y = (D(0,t) Q) S^T + P U                         S <- S D(0,C) + U^T (D(s,C) K)
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlxkernels._arrays import Array, Namespace, Spec, dtype_name
from mlxkernels._math.blocks import Engine
from mlxkernels._math.inputs import first_state, sequences
from mlxkernels._math.sequence import halves, linear_decay, masked, merge_decays


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    gamma: Array
    beta: Array
    state: Array | None
    mask: Array | None
    offsets: Array | None = None  # int32, and known to rise from 0 to T

    @property
    def per_key(self) -> bool:
        return self.gamma.ndim == 4

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        """B, T, Hk, Hv, Dk, Dv."""
        (B, T, Hk, Dk), (Hv, Dv) = self.k.shape, self.v.shape[2:]
        return B, T, Hk, Hv, Dk, Dv

    @property
    def shared(self) -> tuple[str, ...]:
        return ()

    @property
    def results(self) -> tuple[Spec, Spec]:
        B, T, _, Hv, Dk, Dv = self.sizes
        state = Spec((sequences(self), Hv, Dv, Dk), "float32")
        return Spec((B, T, Hv, Dv), dtype_name(self.v)), state


class Options(NamedTuple):
    log_decay: bool
    scale: float
    qk_l2norm: bool


class Tokens(NamedTuple):
    """Float32 inputs with masks and options applied, each [T, B * Hk, G or 1, channels]."""

    q: Array
    k: Array
    v: Array
    decay: Array
    beta: Array


class Chunk(NamedTuple):
    """All that a chunk needs besides the state. Each is [chunks, B * Hk, G, rows, columns]."""

    probes: Array  # D(0,t) K above D(0,t) Q
    values: Array
    solve: Array  # (I + A)^-1 beta
    attend: Array  # P
    keys: Array  # D(s,C) K
    decay: Array  # D(0,C)


def grouped_state(xp: Namespace, inputs: Inputs) -> Array:
    """[B * Hk, G, Dv, Dk]"""
    B, _, Hk, Hv, Dk, Dv = inputs.sizes
    return first_state(xp, inputs).reshape(B * Hk, Hv // Hk, Dv, Dk)


def inverse_norm(xp: Namespace, x: Array) -> Array:
    return 1 / xp.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


def tokens(xp: Namespace, inputs: Inputs, options: Options) -> Tokens:
    """A masked token becomes one that changes nothing and reads nothing."""
    B, T, Hk = inputs.sizes[:3]
    q, k, v, beta = (masked(xp, x, inputs.mask) for x in (*inputs[:3], inputs.beta))
    decay = linear_decay(xp, inputs.gamma, inputs.mask, options.log_decay)
    if options.qk_l2norm:
        q, k = (x * inverse_norm(xp, x) for x in (q, k))
    if options.scale != 1.0:
        q = q * options.scale
    return Tokens._make(
        x.swapaxes(0, 1).reshape(T, B * Hk, x.shape[2] // Hk, -1) for x in (q, k, v, decay, beta)
    )


def _like_values(y: Array, v: Array) -> Array:
    """Outputs that are laid out like `Tokens`, in the shape and dtype of `v`."""
    B, T, Hv, Dv = v.shape
    return y.reshape(T, B, Hv, Dv).swapaxes(0, 1).astype(v.dtype)


def stepwise(xp: Namespace, inputs: Inputs, options: Options) -> tuple[Array, Array]:
    """The definition, unrolled. It has no matrix product, so no device lowers its precision."""
    y_spec, state_spec = inputs.results
    state, outputs = grouped_state(xp, inputs), []
    sequence = tokens(xp, inputs, options)
    for t in range(y_spec.shape[1]):
        q, k, v, decay, beta = (x[t] for x in sequence)
        state = state * decay[..., None, :]
        update = beta * (v - (state * k[..., None, :]).sum(axis=-1))
        state = state + update[..., None] * k[..., None, :]
        outputs.append((state * q[..., None, :]).sum(axis=-1))
    return _like_values(xp.stack(outputs), inputs.v), state.reshape(state_spec.shape)


def chunks(xp: Namespace, sequence: Tokens, size: int) -> Chunk:
    """The state-free work of all chunks at once."""
    count, heads = sequence.q.shape[0] // size, sequence.q.shape[1]

    def split(x: Array) -> Array:
        by_chunk = x.reshape(count, size, *x.shape[1:]).transpose(0, 2, 3, 1, 4)
        return by_chunk.reshape(count * heads, *by_chunk.shape[2:])

    q, k, v, before, beta = map(split, sequence)
    per_key = before.shape[-1] > 1
    if not per_key:
        key_key, query_key = (x @ k.swapaxes(-1, -2) for x in (k, q))

    after = xp.ones_like(before)
    inverse = identity = xp.array(np.eye(size, dtype=np.float32))
    system = identity
    attend = identity * (q * k).sum(axis=-1, keepdims=True)
    for width, pairs in halves(size):
        # Across the middle of a block, D(s,t) = after[s] * before[t], and neither exceeds 1.
        if per_key:
            earlier = (k * after).swapaxes(-1, -2)
            lower, scores = ((x * before) @ earlier for x in (k, q))
        else:
            between = before * after.swapaxes(-1, -2)
            lower, scores = key_key * between, query_key * between
        keep = xp.array(pairs)
        attend = xp.where(keep, scores, attend)
        lower = xp.where(keep, beta * lower, 0.0)
        # Block substitution. Repeated squaring would lose every digit on repeated keys.
        inverse = inverse - (lower if width == 1 else inverse @ lower @ inverse)
        system = system + lower
        before, after = merge_decays(xp, before, after, width)
    # Repeated keys with beta near 2 cost substitution a digit, which one Newton step restores.
    inverse = inverse + inverse @ (identity - system @ inverse)

    probes = xp.concatenate([k * before, q * before], axis=-2)
    solve = inverse * beta.swapaxes(-1, -2)
    parts = probes, v, solve, attend, k * after, before[..., -1:, :]
    return Chunk._make(x.reshape(count, heads, *x.shape[1:]) for x in parts)


def advance(state: Array, chunk: Chunk) -> tuple[Array, Array]:
    """The state after one chunk, and the chunk's outputs."""
    size = chunk.values.shape[-2]
    recalled = chunk.probes @ state.swapaxes(-1, -2)
    updates = chunk.solve @ (chunk.values - recalled[..., :size, :])
    y = recalled[..., size:, :] + chunk.attend @ updates
    return state * chunk.decay + updates.swapaxes(-1, -2) @ chunk.keys, y


def sizes(engine: Engine, inputs: Inputs) -> tuple[int, int]:
    """Per-key decay takes a matrix product for every doubling, so its chunks are shorter."""
    return 16 if inputs.per_key else 32, engine.block


def block(engine: Engine, inputs: Inputs, options: Options) -> tuple[Array, Array]:
    """The block's length is whole chunks, or a smaller power of two."""
    xp, T = engine.xp, inputs.q.shape[1]
    if T == 1:
        return stepwise(xp, inputs, options)
    local = chunks(xp, tokens(xp, inputs, options), min(T, sizes(engine, inputs)[0]))
    last, y = engine.scan(advance, grouped_state(xp, inputs), local)
    return _like_values(y.transpose(0, 3, 1, 2, 4), inputs.v), last.reshape(inputs.results[1].shape)


def around_kernel(
    xp: Namespace,
    inputs: Inputs,
    options: Options,
    kernel: Callable[[Inputs, Options], Sequence[Array]],
) -> tuple[Array, ...]:
    """The gradients, from a kernel that gives the linear decay's and knows no `qk_l2norm`."""
    raw = [masked(xp, x, inputs.mask) for x in inputs[:2]] if options.qk_l2norm else []
    norms = [inverse_norm(xp, x) for x in raw]
    units = [x * norm for x, norm in zip(raw, norms, strict=True)]
    normalised = inputs._replace(q=units[0], k=units[1]) if units else inputs
    gradients = list(kernel(normalised, options._replace(qk_l2norm=False)))
    for i, (unit, norm) in enumerate(zip(units, norms, strict=True)):
        along = (gradients[i] * unit).sum(axis=-1, keepdims=True)
        gradients[i] = (gradients[i] - unit * along) * norm
    if options.log_decay:
        gradients[3] = gradients[3] * linear_decay(xp, inputs.gamma, inputs.mask, True)
    return *(g.astype(x.dtype) for g, x in zip(gradients, inputs[:5], strict=False)), gradients[5]
