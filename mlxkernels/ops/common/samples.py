"""Random calls of any op, and the comparison of what they give with float64."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxkernels.core.arrays import HostArray, Kind, Spec, cast, convert, dtype_in
from mlxkernels.core.op import AnyOp, Role

_STEP = 1e-7  # of a finite difference
_MASKED_TOKEN = 5


class Sample(NamedTuple):
    """A well-conditioned call on NumPy arrays."""

    op: AnyOp
    inputs: Any
    options: Any

    @property
    def specs(self) -> Any:
        return self.op.specs_of(self.inputs)

    def on(self, kind: Kind) -> Any:
        """The inputs as arrays of this library."""
        return self.op.map(self.inputs, lambda x: convert(x, kind))

    def cotangents(self) -> list[HostArray]:
        """Noise in the shape and dtype of each result."""
        random = np.random.default_rng(1)
        return [
            _noise(Role.TOKENS, spec, random).astype(dtype_in(np, spec.dtype))
            for spec in self.op.results(self.specs, self.options)
        ]


def example(op: AnyOp, B: int, T: int, dtype: str, sizes: Mapping[str, int]) -> Sample:
    return filled(op, *op.examples.describe(B, T, dtype, **sizes))


def filled(op: AnyOp, specs: Any, options: Any) -> Sample:
    """A call with these shapes and dtypes. Any offsets make one sequence of all tokens."""
    random = np.random.default_rng(0)
    given = op.given(specs, *Role)
    noise = {name: _noise(op.inputs[name].role, spec, random) for name, spec in given.items()}
    for name, spec in op.given(specs, Role.OFFSETS).items():
        noise[name] = np.sign(np.arange(spec.size)) * op.first(specs, Role.TOKENS).shape[1]
    inputs = op.examples.condition(op.replace(specs, noise), options, random)
    rounded = {name: cast(np, getattr(inputs, name), spec.dtype) for name, spec in given.items()}
    return Sample(op, op.replace(inputs, rounded), options)


def _noise(role: Role, spec: Spec, random: np.random.Generator) -> HostArray:
    if role is Role.MASK:
        return np.arange(spec.size).reshape(spec.shape) != _MASKED_TOKEN
    if "float" not in spec.dtype:
        return random.integers(0, 2**32, spec.shape, np.uint32)
    return random.standard_normal(spec.shape, np.float32)


class Expected:
    """What a call should give. Gradients are judged by finite differences in one direction each."""

    def __init__(self, sample: Sample, cotangents: Sequence[HostArray] = ()) -> None:
        op, options = sample.op, sample.options
        names = op.differentiable(sample.inputs)
        wide = {name: getattr(sample.inputs, name).astype(np.float64) for name in names}

        def reference(changes: Mapping[str, HostArray]) -> Sequence[HostArray]:
            return op.examples.reference(op.replace(sample.inputs, {**wide, **changes}), options)

        self.results = reference({})
        self._slopes: list[tuple[HostArray, float]] = []
        random = np.random.default_rng(1)
        for name, x in wide.items() if cotangents else ():
            direction = random.standard_normal(x.shape)
            moved = reference({name: x + _STEP * direction})
            rises = zip(moved, self.results, cotangents, strict=True)
            rise = sum(np.sum((after - before) * weight) for after, before, weight in rises)
            self._slopes.append((direction, float(rise) / _STEP))

    def error_of_results(self, results: Sequence[HostArray]) -> float:
        """The worst relative error among them."""
        pairs = zip(results, self.results, strict=True)
        return float(np.max([relative_error(got, wanted) for got, wanted in pairs]))

    def error_of_gradients(self, gradients: Sequence[HostArray]) -> float:
        """The same for the gradients that `Op.differentiable` lists."""
        errors = []
        for gradient, (direction, slope) in zip(gradients, self._slopes, strict=True):
            wide = gradient.astype(np.float64)
            # Along a standard normal direction, a slope has the size of the gradient's norm.
            errors.append(abs(np.vdot(wide, direction) - slope) / _norm(wide))
        return float(np.max(errors))


def relative_error(got: HostArray, expected: HostArray) -> float:
    return float(np.linalg.norm(got.astype(np.float64) - expected) / _norm(expected))


def _norm(x: HostArray) -> float:
    return max(float(np.linalg.norm(x)), 1e-30)
