"""A recurrent op's inputs for timing, and the check of what a contender makes of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlxkernels import _arrays, _samples
from mlxkernels._arrays import Array, Kind
from mlxkernels._reference import Expected
from mlxkernels.bench import limits
from mlxkernels.bench.harness import Runner, Settings, Skip

_DECODE_STEPS = 64


def read_all(results: Sequence[Array]) -> list[Array]:
    return list(map(_arrays.to_numpy, results))


class Workload:
    """One call of `tokens` tokens. Forward, one token is a loop of calls that carries the state.

    A backward run gives y, the state and a gradient for each of `arrays`.
    """

    def __init__(self, op: str, settings: Settings, tokens: int) -> None:
        self.settings, self.tokens, self.backward = settings, tokens, settings.backward
        self.calls = _DECODE_STEPS if tokens == 1 and not settings.backward else 1
        make, sizes = _samples.MAKERS[op][0], dict(settings.sizes)
        self.sample = make(sizes.pop("B"), tokens * self.calls, settings.dtype, **sizes)
        self.arrays, self.per_token = list(self.sample.arrays.values()), len(self.sample.tokens)
        self._converted: dict[Kind, list[Array]] = {}

    def converted(self, kind: Kind) -> list[Array]:
        if reason := _arrays.missing(kind):
            raise Skip(reason)
        if kind not in self._converted:
            self._converted[kind] = [_arrays.convert(x, kind) for x in self.arrays]
        return self._converted[kind]

    def cotangents(self, arrays: Sequence[Array]) -> tuple[Array, Array]:
        return arrays[list(self.sample.arrays).index(self.sample.like_y)], arrays[-1]

    def require_room_to_unroll(self) -> None:
        needed = self.tokens * self.sample.state.nbytes * (5 if self.backward else 1)
        if needed > limits.physical_bytes() / 2:
            raise Skip(f"it unrolls the loop here, which would take about {needed / 2**30:.0f} GiB")

    def runner(
        self,
        step: Callable[..., Any],
        sequence: Sequence[Array],
        state: Array,
        read_y: Callable[[Array], Array] = _arrays.to_numpy,
        read_state: Callable[[Array], Array] = _arrays.to_numpy,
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
            results, gradients = mx.vjp(op, list(arrays), list(self.cotangents(arrays)))
            return [*results, *gradients]

        return with_gradients if self.backward else op

    def mlx_runner(self, op: Callable[..., Any]) -> Runner:
        """`op` takes `arrays`, and gives all that a run should."""
        arrays, mx = self.converted("mlx"), _arrays.namespace("mlx")
        sequence, parameters = arrays[: self.per_token], arrays[self.per_token : -1]

        def step(*given: Array) -> Any:
            results = op(*given[:-1], *parameters, given[-1])
            mx.eval(results)
            return results

        if self.backward:
            return Runner(lambda: step(*sequence, arrays[-1]), read_all)
        return self.runner(step, sequence, arrays[-1])

    def error_of(self, results: Sequence[Array]) -> float:
        names = [self.sample.like_y, "initial_state", *self.sample.arrays]
        return self._expected.error_of(list(map(self._checked, names, results)))

    def _checked(self, name: str, x: Array) -> Array:
        """The part of an array that is compared. The delta rule in float64 is too slow for all."""
        if "Hk" not in (sizes := self.settings.sizes):
            return x
        heads = slice(-1 if name in ("q", "k") else -sizes["Hv"] // sizes["Hk"], None)
        return x[-1:, heads] if name == "initial_state" else x[-1:, :, heads]

    @functools.cached_property
    def _expected(self) -> Expected:
        arrays = {name: self._checked(name, x) for name, x in self.sample.arrays.items()}
        cotangents = self.cotangents(list(arrays.values())) if self.backward else ()
        return Expected(self.sample.reference, arrays, cotangents)
