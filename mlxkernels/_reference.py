"""The ops in float64, by their definitions, for checking results where the tests are absent.

Each takes NumPy arrays under the op's own names, and shares no code with any back end.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mlxkernels._arrays import Array

Reference = Callable[..., Sequence[Array]]

_STEP = 1e-7


def gated_delta_update(
    q: Array, k: Array, v: Array, gamma: Array, beta: Array, initial_state: Array
) -> Sequence[Array]:
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    S, y = initial_state.copy(), np.empty(v.shape)
    for t in range(v.shape[1]):
        S *= gamma[:, t].reshape(*S.shape[:2], 1, -1)
        error = v[:, t, ..., None] - S @ k[:, t, ..., None]
        S += beta[:, t, :, None, None] * error * k[:, t, :, None]
        y[:, t] = (S @ q[:, t, ..., None])[..., 0]
    return y, S


def selective_scan(
    x: Array, dt: Array, B: Array, C: Array, A: Array, D: Array, initial_state: Array
) -> Sequence[Array]:
    """With `dt_softplus`, and variable B and C."""
    h, y, dt = initial_state.copy(), D * x, np.logaddexp(dt, 0)
    for t in range(x.shape[1]):
        h *= np.exp(dt[:, t, :, None] * A)
        h += (dt[:, t] * x[:, t])[..., None] * B[:, t, None]
        y[:, t] += (h @ C[:, t, :, None])[..., 0]
    return y, h


def ssd(
    x: Array, dt: Array, B: Array, C: Array, A: Array, D: Array, initial_state: Array
) -> Sequence[Array]:
    """With `dt_softplus`."""
    S, y, dt = initial_state.copy(), D[:, None] * x, np.logaddexp(dt, 0)
    for t in range(x.shape[1]):
        written, read = (np.repeat(P[:, t], len(A) // P.shape[2], axis=1) for P in (B, C))
        S *= np.exp(dt[:, t] * A)[..., None, None]
        S += (dt[:, t, :, None] * x[:, t])[..., None] * written[:, :, None]
        y[:, t] += (S @ read[..., None])[..., 0]
    return y, S


def causal_conv1d(x: Array, weight: Array, initial_state: Array) -> Sequence[Array]:
    """With the "silu" activation."""
    T, inputs = x.shape[1], np.concatenate([initial_state, x], axis=1)
    y = sum(inputs[:, k : k + T] * tap for k, tap in enumerate(weight.T))
    return y / (1 + np.exp(-y)), inputs[:, T:]


def causal_attention(q: Array, k: Array, v: Array) -> Sequence[Array]:
    """The output and the log-sum-exp, for scores of a moderate size."""
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    seen = np.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1])
    weights = seen * np.exp(np.einsum("bihd,bjhd->bhij", q, k) * q.shape[3] ** -0.5)
    totals = weights.sum(axis=3)
    return np.einsum("bhij,bjhd->bihd", weights / totals[..., None], v), np.log(totals)


class Expected:
    """What a call should give. Gradients are judged by finite differences in one direction each."""

    def __init__(
        self, reference: Reference, arrays: Mapping[str, Array], cotangents: Sequence[Array] = ()
    ) -> None:
        wide = {name: x.astype(np.float64) for name, x in arrays.items()}
        self.results = reference(**wide)
        self._slopes: list[tuple[Array, float]] = []
        random = np.random.default_rng(1)
        for name, x in wide.items() if cotangents else ():
            direction = random.standard_normal(x.shape)
            moved = zip(
                reference(**wide | {name: x + _STEP * direction}), self.results, strict=True
            )
            rise = sum(np.sum((a - b) * w) for (a, b), w in zip(moved, cotangents, strict=True))
            self._slopes.append((direction, rise / _STEP))

    def error_of(self, results: Sequence[Array]) -> float:
        """The worst relative error of y, the state, and then a gradient for each array."""
        wide = [x.astype(np.float64) for x in results]
        errors = [relative_error(a, b) for a, b in zip(wide, self.results, strict=False)]
        for gradient, (direction, slope) in zip(wide[2:], self._slopes, strict=False):
            # Along a standard normal direction, a slope has the size of the gradient's norm.
            errors.append(abs(np.vdot(gradient, direction) - slope) / _norm(gradient))
        return float(np.max(errors))


def relative_error(got: Array, expected: Array) -> float:
    return float(np.linalg.norm(got.astype(np.float64) - expected) / _norm(expected))


def _norm(x: Array) -> float:
    return max(float(np.linalg.norm(x)), 1e-30)
