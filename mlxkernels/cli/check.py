"""Compare every op and variant that this machine can run with float64, forward and backward."""

import argparse
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import mlxkernels as mk
from mlxkernels import _arrays, _reference, _samples
from mlxkernels._arrays import Array, Kind
from mlxkernels._call import Call
from mlxkernels._dispatch import Explanation
from mlxkernels._explain import validated
from mlxkernels._reference import Expected, relative_error
from mlxkernels.bench import variants
from mlxkernels.bench.workload import read_all
from mlxkernels.cli import doctor

_T, _MASKED = 70, 5  # the masked token holds NaN
_SIZES = [
    ("gated_delta_update", {"Hk": 1, "Hv": 2, "Dk": 128, "Dv": 32}),
    ("gated_delta_update", {"Hk": 1, "Hv": 2, "Dk": 128, "Dv": 32, "per_key": 1}),
    ("selective_scan", {"D": 40, "N": 16}),
    ("ssd", {"H": 2, "P": 16, "G": 1, "N": 64}),
    ("causal_conv1d", {"C": 40, "K": 4}),
]
_ROUND_TRIPS = {"bfloat16": 2e-3, "float16": 3e-4, "fp8": 3e-2, "int8": 8e-3, "int4": 1e-1}


class _Check(NamedTuple):
    title: str
    where: str
    limit: float
    error: Callable[[], float]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulator", action="store_true", help="also the Metal kernels, simulated"
    )


def run(arguments: argparse.Namespace) -> int:
    print("```", *doctor.machine(), "", sep="\n", flush=True)
    outcomes = []
    for backend, kind in variants.backends(arguments.simulator).items():
        for check in itertools.chain(_recurrences(backend, kind), _attention(backend, kind)):
            try:
                error = check.error()
                outcomes.append(error <= check.limit)
                found = f"{error:.1e}" if outcomes[-1] else f"{error:.1e}, over {check.limit:.0e}"
            except Exception as failure:  # whatever it is, it belongs in the report
                outcomes.append(False)
                found = f"{type(failure).__name__}: {str(failure)[:1000]}"
            print(
                f"{'ok  ' if outcomes[-1] else 'FAIL'} {check.where:21} {check.title:46} {found}",
                flush=True,
            )
    print(f"\n{sum(outcomes)} of {len(outcomes)} checks passed", "```", sep="\n")
    return int(not outcomes or not all(outcomes))


def _limit(backend: str, dtype: str = "float32", variant: str = "") -> float:
    """On a GPU, MLX's own matrix product may keep as few bits as nax does."""
    is_rough = variant == "nax" or (backend == "mlx" and mk.device.current("mlx").platform != "cpu")
    return 2e-2 if is_rough or dtype != "float32" else 1e-4


def _recurrences(backend: str, kind: Kind) -> Iterator[_Check]:
    """Metal compiles a kernel for each dtype. The other back ends widen first."""
    dtypes = ["float32", *["bfloat16"] * backend.startswith("metal")]
    for (op, sizes), dtype in itertools.product(_SIZES, dtypes):
        sample = _samples.MAKERS[op][0](2, _T, dtype, **sizes)
        expected = Expected(sample.reference, sample.arrays, sample.cotangents)
        arrays = [
            np.insert(x, _MASKED, np.nan, 1) if name in sample.tokens else x
            for name, x in sample.arrays.items()
        ]
        given = sample.keywords(*(_arrays.convert(x, kind) for x in arrays))
        mask = _arrays.convert(np.tile(np.arange(_T + 1) != _MASKED, (2, 1)), kind)
        forward = validated(op, **given, mask=mask)
        backward = forward._replace(cotangents=(given[sample.like_y], given["initial_state"]))
        for call, direction in ((forward, "forward"), (backward, "backward")):
            title = " ".join([op, *["per-key"] * ("per_key" in sizes), dtype, direction])
            for chosen in variants.of(backend, call):
                error = functools.partial(_recurrent_error, sample, expected, call, chosen)
                yield _Check(
                    title,
                    f"{backend}/{chosen.variant}",
                    _limit(backend, dtype, chosen.variant),
                    error,
                )


def _recurrent_error(
    sample: _samples.Sample, expected: Expected, call: Call, chosen: Explanation
) -> float:
    found = {name: _arrays.to_numpy(x) for name, x in variants.run(call, chosen).items()}
    found |= {
        name: np.delete(found[name], _MASKED, 1) for name in found.keys() & {"y", *sample.tokens}
    }
    results = (
        [*expected.results, *(found[name] for name in sample.arrays)]
        if call.cotangents
        else list(found.values())
    )
    return expected.error_of(results)


def _attention(backend: str, kind: Kind) -> Iterator[_Check]:
    random = np.random.default_rng(0)
    q, k, v = host = [
        random.standard_normal((2, T, H, 64), np.float32) for T, H in ((9, 4), (_T, 2), (_T, 2))
    ]
    arrays = [_arrays.convert(x, kind) for x in host]

    def dense() -> float:
        cotangents = q, q[..., 0].swapaxes(1, 2)
        expected = Expected(_reference.causal_attention, {"q": q, "k": k, "v": v}, cotangents)
        op = functools.partial(mk.attention, causal=True, return_lse=True, backend=backend)
        return expected.error_of(
            read_all(
                _with_gradients(kind, op, arrays, [_arrays.convert(x, kind) for x in cotangents])
            )
        )

    def cached(format: str) -> float:
        """Of attention on what was stored, or of the round trip if the format allows less."""
        cache = mk.KVCache(2, 2, 64, format=format, page_size=16, backend=backend)
        cache.append(*arrays[1:])
        keys, values = (x.astype(np.float64) for x in read_all(cache.dequantize()))
        (got,), want = (
            read_all([cache.attend(arrays[0], num_splits=3)]),
            _reference.causal_attention(q, keys, values)[0],
        )
        stored = relative_error(np.stack([keys, values]), np.stack([k, v]))
        return float(
            np.max([relative_error(got, want), 0.0 if stored < _ROUND_TRIPS[format] else stored])
        )

    def merged() -> float:
        weight, a, b = (x[0, :9, 0] for x in arrays)
        result = _arrays.to_numpy(mk.merge_lora(weight, a, b[:, :9], 0.5))
        return relative_error(
            result, q[0, :, 0] + 0.5 * v[0, :9, 0, :9].astype(float) @ k[0, :9, 0]
        )

    yield _Check(
        "attention forward and backward",
        backend,
        _limit("mlx" if kind == "mlx" else backend),
        dense,
    )
    for format in _ROUND_TRIPS:
        yield _Check(
            f"KVCache {format} append and attend",
            backend,
            _limit(backend),
            functools.partial(cached, format),
        )
    if backend == kind:
        yield _Check("merge_lora", backend, _limit(backend), merged)


def _with_gradients(
    kind: Kind, op: Any, arrays: Sequence[Array], cotangents: Sequence[Array]
) -> list[Array]:
    if kind == "mlx":
        results, gradients = _arrays.namespace("mlx").vjp(op, arrays, cotangents)
        return [*results, *gradients]
    results, pull_back = importlib.import_module("jax").vjp(op, *arrays)
    return [*results, *pull_back(tuple(cotangents))]
