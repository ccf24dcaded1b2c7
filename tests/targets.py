"""Every way to run an op. Adding a back end to the contract suites is adding a line here."""

import re
from dataclasses import dataclass
from unittest import mock

import jax
import mlx.core as mx
import numpy as np

import mlxkernels as mk
from mlxkernels import _settings
from tests import arrays
from tests.oracle import relative_rms

_CHUNK_SIZES = {"sequential": 1, "simdgroup": 8, "nax": 16}


@dataclass(frozen=True)
class Target:
    backend: str
    variant: str
    kind: str
    jit: bool = False

    def __str__(self):
        return f"{self.backend}-{self.variant}-{self.kind}{'-jit' * self.jit}"

    @property
    def chunked_metal(self):
        return self.variant in ("simdgroup", "nax")

    def call(self, op, **arguments):
        """Runs `op` on this target's own arrays, and makes sure that nothing else ran instead."""
        data = {n: x for n, x in arguments.items() if isinstance(x, arrays.TYPES[self.kind])}
        options = {n: x for n, x in arguments.items() if n not in data}
        options["backend"] = self.backend
        if self.variant in _CHUNK_SIZES:
            options["chunk_size"] = _CHUNK_SIZES[self.variant]

        def function(data):
            plan = mk.explain(op, **data, **options)
            assert plan.backend == self.backend
            assert self.variant in (plan.variant, "automatic")
            return op(**data, **options)

        with self.preference():
            return (jax.jit(function) if self.jit else function)(data)

    def run(self, op, **arguments):
        """The same, from NumPy to NumPy."""
        results = self.call(op, **arrays.all_to(self.kind, arguments))
        assert all(isinstance(x, arrays.TYPES[self.kind]) for x in results)
        return tuple(map(arrays.to_numpy, results))

    def gradients(self, op, cotangents, **arguments):
        """The results and the gradient of every float array, from NumPy to NumPy."""
        arguments = arrays.all_to(self.kind, arguments)
        names = [n for n, x in arguments.items() if re.search("float|complex", _dtype(x))]

        def function(*floats):
            return self.call(op, **arguments | dict(zip(names, floats, strict=True)))

        primals = [arguments[name] for name in names]
        cotangents = tuple(arrays.to_library(x, self.kind) for x in cotangents)
        with self.preference():
            if self.kind == "jax":
                results, pull_back = jax.vjp(function, *primals)
                # JAX's complex gradients are the conjugates of MLX's.
                gradients = [x.conj() for x in pull_back(tuple(x.conj() for x in cotangents))]
            else:
                results, gradients = mx.vjp(function, primals, cotangents)
        return list(map(arrays.to_numpy, results)), dict(
            zip(names, map(arrays.to_numpy, gradients), strict=True)
        )

    def preference(self):
        # Not through os.environ: XLA's threads call getenv, and crash if it is rewritten meanwhile.
        return mock.patch.object(_settings, "native_enabled", return_value=self.variant != "xla")

    def tolerance(self, hard=False):
        if self.variant == "nax":
            return 2e-2 if hard else 3e-3
        return 1e-4 if hard else 1e-5

    def assert_close(self, results, expected, hard=False):
        for index, (got, want) in enumerate(zip(results, expected, strict=True)):
            _assert_within(got, want, self.tolerance(hard), f"result {index}")

    def assert_gradient(self, got, expected, name=""):
        """No backward pass uses nax, so every target has float32's limit."""
        _assert_within(got, expected, 1e-4, f"gradient of {name}")


def _dtype(x):
    return str(getattr(x, "dtype", ""))


def _assert_within(got, want, tolerance, title):
    """A 16-bit result may add the error of rounding the exact one, and nothing more."""
    want = np.asarray(want)
    rounding = relative_rms(want.astype(got.dtype), want) if got.itemsize == 2 else 0.0
    error, limit = relative_rms(got, want), tolerance + rounding
    assert error <= limit, f"{title}: relative RMS error {error:.2e} > {limit:.2e}"


_PORTABLE = [
    Target("jax", "native", "jax"),
    Target("jax", "native", "jax", jit=True),
    Target("jax", "native", "mlx"),
    Target("jax", "xla", "jax"),
    Target("mlx", "ops", "mlx"),
]
_METAL = ("metal-sim", "metal")
TARGETS = [
    *_PORTABLE,
    *(Target(backend, name, "mlx") for backend in _METAL for name in _CHUNK_SIZES),
]
# For ops whose Metal variant follows from the shapes. A test module may import it as TARGETS.
AUTOMATIC = [*_PORTABLE, *(Target(backend, "automatic", "mlx") for backend in _METAL)]
