"""Inputs for timing the gated delta rule, and the check of what a contender makes of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxkernels import _arrays
from mlxkernels._arrays import Array, Kind
from mlxkernels.bench.harness import Runner, Skip

_DECODE_STEPS = 64


class Shape(NamedTuple):
    B: int
    Hk: int
    Hv: int
    Dk: int
    Dv: int
    dtype: str
    per_key: bool
    backward: bool


def read_all(results: Sequence[Array]) -> list[Array]:
    return list(map(_arrays.to_numpy, results))


def in_float64(q: Array, k: Array, v: Array, gamma: Array, beta: Array, S: Array) -> list[Array]:
    """y and the last state of one head."""
    outputs = []
    for query, key, value, gate, rate in zip(q, k, v, gamma, beta, strict=True):
        S = S * gate
        S = S + np.outer(rate * (value - S @ key), key)
        outputs.append(S @ query)
    return [np.stack(outputs), S]


class Workload:
    """One call of `tokens` tokens. Forward, one token is a loop of calls that carries the state.

    A backward run gives y, the state and the six gradients. The inputs v and the initial state,
    which have the right shapes, double as the cotangents.
    """

    def __init__(self, shape: Shape, tokens: int) -> None:
        self.shape, self.tokens = shape, tokens
        self.calls = _DECODE_STEPS if tokens == 1 and not shape.backward else 1
        B, Hk, Hv, Dk, Dv, dtype, per_key, _ = shape
        T, random = tokens * self.calls, np.random.default_rng(0)
        q, k, v = (
            random.standard_normal((B, T, *head), np.float32)
            for head in ((Hk, Dk), (Hk, Dk), (Hv, Dv))
        )
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        self.arrays = (
            *(_arrays.cast(np, x, dtype) for x in (q, k, v)),
            1 - 0.1 * random.random((B, T, Hv, Dk) if per_key else (B, T, Hv), np.float32),
            random.random((B, T, Hv), np.float32),
            random.standard_normal((B, Hv, Dv, Dk), np.float32),
        )
        self._converted: dict[Kind, list[Array]] = {}

    def converted(self, kind: Kind) -> list[Array]:
        if reason := _arrays.missing(kind):
            raise Skip(reason)
        if kind not in self._converted:
            self._converted[kind] = [_arrays.convert(x, kind) for x in self.arrays]
        return self._converted[kind]

    def runner(
        self,
        step: Callable[..., Any],
        sequence: Sequence[Array],
        state: Array,
        read_y: Callable[[Array], Array],
        read_state: Callable[[Array], Array],
    ) -> Runner:
        """`step(*tokens, state)` gives y and the next state, and waits for them."""
        parts = [sequence]
        if self.calls > 1:
            parts = [[x[:, t : t + 1] for x in sequence] for t in range(self.calls)]

        def run() -> tuple[list[Array], Array]:
            outputs, carried = [], state
            for part in parts:
                y, carried = step(*part, carried)
                outputs.append(y)
            return outputs, carried

        def read(results: tuple[list[Array], Array]) -> list[Array]:
            return [np.concatenate(list(map(read_y, results[0])), axis=1), read_state(results[1])]

        return Runner(run, read)

    def for_mlx(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """`op`, with its gradients if this workload has them."""
        mx = _arrays.namespace("mlx")

        def with_gradients(*arrays: Array) -> list[Array]:
            results, gradients = mx.vjp(op, list(arrays), [arrays[2], arrays[5]])
            return [*results, *gradients]

        return with_gradients if self.shape.backward else op

    def mlx_runner(self, op: Callable[..., Any]) -> Runner:
        """`op` gives all that a run should."""
        *sequence, state = self.converted("mlx")
        mx = _arrays.namespace("mlx")

        def step(*arrays: Array) -> Any:
            results = op(*arrays)
            mx.eval(results)
            return results

        if self.shape.backward:
            return Runner(lambda: step(*sequence, state), read_all)
        return self.runner(step, sequence, state, _arrays.to_numpy, _arrays.to_numpy)

    def error_of(self, results: Sequence[Array]) -> float:
        """The worst relative error against float64, in the first and the last head."""
        errors = []
        for i, expected in self._expected.items():
            for got, want in zip((results[0][i, :, i], results[1][i, i]), expected, strict=True):
                errors.append(np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want))
        for n, (direction, slope) in enumerate(self._slopes):
            # Along a standard normal direction, a slope has the size of the gradient's norm.
            gradient = self._head(results[2 + n], n, 0)
            size = max(np.linalg.norm(gradient), 1e-30)
            errors.append(abs(np.sum(gradient * direction) - slope) / size)
        return float(np.max(errors))

    def _head(self, x: Array, n: int, h: int) -> Array:
        """Value head h of the first row, or of the last if h is -1, of an array like input n."""
        b = min(h, 0)
        return (x[b, h] if n == 5 else x[b, :, b if n < 2 else h]).astype(float)

    def _inputs(self, h: int) -> list[Array]:
        return [self._head(x, n, h) for n, x in enumerate(self.arrays)]

    @functools.cached_property
    def _expected(self) -> dict[int, list[Array]]:
        return {h: in_float64(*self._inputs(h)) for h in (0, -1)}

    @functools.cached_property
    def _slopes(self) -> list[tuple[Array, float]]:
        """For each input of the first head: a random direction, and the loss's slope along it."""
        random, step, slopes = np.random.default_rng(1), 1e-8, []

        def loss(h: int, n: int, change: Array) -> float:
            inputs = self._inputs(h)
            y, state = in_float64(*(x + change if i == n else x for i, x in enumerate(inputs)))
            return np.sum(y * inputs[2]) + np.sum(state * inputs[5])

        for n, x in enumerate(self._inputs(0) if self.shape.backward else []):
            direction = random.standard_normal(x.shape)
            heads = range(self.shape.Hv // self.shape.Hk if n < 2 else 1)  # q and k serve a group
            rise = sum(loss(h, n, step * direction) - loss(h, n, -step * direction) for h in heads)
            slopes.append((direction, rise / (2 * step)))
        return slopes
