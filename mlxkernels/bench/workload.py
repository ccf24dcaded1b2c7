"""A recurrent op's inputs for timing, and the check of what a contender makes of them."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mlxkernels.bench import limits
from mlxkernels.bench.harness import Runner, Settings, Skip
from mlxkernels.core.arrays import Array, HostArray, Kind, convert, missing, namespace, to_numpy
from mlxkernels.core.op import AnyOp, Role
from mlxkernels.ops.common import samples

_DECODE_STEPS = 64

# From the sizes, an input's name or "output", and that array, the part that is compared.
CheckedPart: TypeAlias = Callable[[Mapping[str, int], str, HostArray], HostArray]


def read_all(results: Sequence[Array]) -> list[HostArray]:
    return list(map(to_numpy, results))


def torch_tensor(x: HostArray, dtype: str = "float32", device: str = "cpu") -> Any:
    torch = importlib.import_module("torch")
    return torch.from_numpy(x.astype(np.float32)).to(device, getattr(torch, dtype))


class Workload:
    """One call of `tokens` tokens. Forward, one token is a loop of calls that carries the states.

    Its `arrays` are the inputs for each token, then the parameters, and then the states. A backward
    run gives the op's results, and then a gradient for each of those.
    """

    def __init__(
        self, op: AnyOp, settings: Settings, tokens: int, checked_part: CheckedPart | None = None
    ) -> None:
        self.op, self.settings, self.tokens = op, settings, tokens
        self.backward = settings.backward
        self.calls = _DECODE_STEPS if tokens == 1 and not settings.backward else 1
        sizes = dict(settings.sizes)
        self.sample = samples.example(
            op, sizes.pop("B"), tokens * self.calls, settings.dtype, sizes
        )
        groups = [op.given(self.sample.inputs, role) for role in (Role.TOKENS, Role.PARAMETER)]
        self.names = [*groups[0], *groups[1], *op.states]
        self.arrays: list[HostArray] = [getattr(self.sample.inputs, name) for name in self.names]
        self.cotangents = self.sample.cotangents() if self.backward else []
        self._counts = len(groups[0]), len(groups[0]) + len(groups[1])
        self._checked_part = checked_part
        self._converted: dict[Kind, list[Any]] = {}

    def split(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The tokens, the parameters and the states among arrays that are ordered as `arrays`."""
        tokens, operands = self._counts
        return arrays[:tokens], arrays[tokens:operands], arrays[operands:]

    def inputs(self, arrays: Sequence[Array]) -> Any:
        """The op's inputs, from arrays that are ordered as `arrays`."""
        return self.op.replace(self.sample.inputs, dict(zip(self.names, arrays, strict=True)))

    @property
    def state_bytes(self) -> int:
        return sum(x.nbytes for x in self.split(self.arrays)[2])

    def converted(self, kind: Kind) -> list[Any]:
        if reason := missing(kind):
            raise Skip(reason)
        if kind not in self._converted:
            self._converted[kind] = [convert(x, kind) for x in self.arrays]
        return self._converted[kind]

    def require_room_to_unroll(self) -> None:
        needed = self.tokens * self.state_bytes * (5 if self.backward else 1)
        limits.skip_unless_it_fits("it unrolls the loop here, which", needed)

    def runner(
        self,
        step: Callable[..., Sequence[Any]],
        sequence: Sequence[Any],
        states: Sequence[Any],
        read_output: Callable[[Any], HostArray] = to_numpy,
        read_state: Callable[[Any], HostArray] = to_numpy,
        wait: Callable[[Any], object] = lambda results: None,
    ) -> Runner:
        """`step(*tokens, *states)` gives the outputs and the next states. `wait` ends a run."""
        parts, count = [sequence], len(states)
        if self.calls > 1:
            parts = [[x[:, t : t + 1] for x in sequence] for t in range(self.calls)]
        wait(parts)

        def run() -> tuple[list[Sequence[Any]], Sequence[Any]]:
            outputs, carried = [], states
            for part in parts:
                results = step(*part, *carried)
                outputs.append(results[:-count])
                carried = results[-count:]
            wait([outputs, carried])
            return outputs, carried

        def read(results: tuple[list[Sequence[Any]], Sequence[Any]]) -> list[HostArray]:
            by_output = zip(*results[0], strict=True)
            joined = [np.concatenate(list(map(read_output, steps)), axis=1) for steps in by_output]
            return [*joined, *map(read_state, results[1])]

        return Runner(run, read)

    def for_mlx(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """`op`, with its gradients if this workload has them."""
        mx, cotangents = namespace("mlx"), [convert(x, "mlx") for x in self.cotangents]

        def with_gradients(*arrays: Array) -> list[Array]:
            results, gradients = mx.vjp(op, list(arrays), cotangents)
            return [*results, *gradients]

        return with_gradients if self.backward else op

    def mlx_runner(self, op: Callable[..., Any], each_step: bool = False) -> Runner:
        """`op` takes `arrays`. A loop of steps is evaluated once, unless `each_step` is set."""
        mx, (sequence, parameters, states) = namespace("mlx"), self.split(self.converted("mlx"))

        def step(*given: Array) -> Any:
            results = op(*given[: len(sequence)], *parameters, *given[len(sequence) :])
            if each_step or self.backward:
                mx.eval(results)
            return results

        if self.backward:
            return Runner(lambda: step(*sequence, *states), read_all)
        return self.runner(step, sequence, states, wait=mx.eval)

    def error_of(self, found: Sequence[HostArray]) -> float:
        count = len(self._result_names)
        errors = [self._expected.error_of_results(self._parts(self._result_names, found[:count]))]
        if self.backward:
            by_name = dict(zip(self.names, self._parts(self.names, found[count:]), strict=True))
            gradients = [by_name[name] for name in self.op.differentiable(self.sample.inputs)]
            errors.append(self._expected.error_of_gradients(gradients))
        return float(np.max(errors))

    def _parts(self, names: Sequence[str], arrays: Sequence[HostArray]) -> list[HostArray]:
        if (part := self._checked_part) is None:
            return list(arrays)
        return [part(self.settings.sizes, *pair) for pair in zip(names, arrays, strict=True)]

    @functools.cached_property
    def _result_names(self) -> list[str]:
        count = len(self.op.results(self.sample.specs, self.sample.options))
        return [*["output"] * (count - len(self.op.states)), *self.op.states]

    @functools.cached_property
    def _expected(self) -> samples.Expected:
        part = self.sample._replace(inputs=self.inputs(self._parts(self.names, self.arrays)))
        cotangents = self._parts(self._result_names, self.cotangents) if self.backward else []
        return samples.Expected(part, cotangents)


class Peer(NamedTuple):
    library: str | None  # as in `Contender`
    build: Callable[[Workload], Runner]
