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


class Workload:
    """One call of `tokens` tokens. For one token, it is a loop of calls that carries the state."""

    def __init__(self, shape: Shape, tokens: int) -> None:
        self.shape, self.tokens = shape, tokens
        self.calls = _DECODE_STEPS if tokens == 1 else 1
        B, Hk, Hv, Dk, Dv, dtype, per_key = shape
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

    def mlx_runner(self, op: Callable[..., Any]) -> Runner:
        *sequence, state = self.converted("mlx")
        mx = _arrays.namespace("mlx")

        def step(*arrays: Array) -> Any:
            results = op(*arrays)
            mx.eval(results)
            return results

        return self.runner(step, sequence, state, _arrays.to_numpy, _arrays.to_numpy)

    def error_of(self, results: Sequence[Array]) -> float:
        """Relative RMS error of the first and the last head, against float64."""
        errors = []
        for head, expected in self._expected.items():
            y, state = results[0][head[0], :, head[1]], results[1][head]
            for got, want in zip((y, state), expected, strict=True):
                errors.append(np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want))
        return float(np.max(errors))

    @functools.cached_property
    def _expected(self) -> dict[tuple[int, int], tuple[Array, Array]]:
        q, k, v, gamma, beta, state = self.arrays
        expected = {}
        for i in (0, -1):
            S, outputs = state[i, i].astype(float), []
            head = (x[i, :, i].astype(float) for x in (q, k, v, gamma, beta))
            for query, key, value, gate, rate in zip(*head, strict=True):
                S = S * gate
                S = S + np.outer(rate * (value - S @ key), key)
                outputs.append(S @ query)
            expected[i, i] = np.stack(outputs), S
        return expected
