"""Compare every op and variant that this machine can run with float64, forward and backward."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import mlxkernels as mk
from mlxkernels.bench import variants
from mlxkernels.bench.variants import Route
from mlxkernels.bench.workload import read_all
from mlxkernels.cli import doctor
from mlxkernels.core.arrays import TITLES, HostArray, convert, namespace, to_numpy, wait_for
from mlxkernels.core.kernel import DIRECTIONS, AnyKernel
from mlxkernels.core.op import AnyOp, Role
from mlxkernels.ops.attention import declaration as attention
from mlxkernels.ops.common import samples
from mlxkernels.ops.common.samples import Expected, Sample, relative_error
from mlxkernels.ops.experts import chosen
from mlxkernels.ops.linear import declaration as linear
from mlxkernels.runtime import plans, registry
from mlxkernels.runtime.call import Call
from mlxkernels.runtime.validation import validate

_ROWS, _TOKENS, _FEW_TOKENS = 2, 70, 7
_MASKED = 5  # where an op takes a mask, a token of NaN is put in here and masked
_ROUND_TRIPS = {"bfloat16": 2e-3, "float16": 3e-4, "fp8": 3e-2, "int8": 8e-3, "int4": 1e-1}


class _Check(NamedTuple):
    where: str
    title: str
    limit: float
    error: Callable[[], float]


class _Case(NamedTuple):
    title: str
    dtype: str
    sample: Sample
    is_for_cpp: bool  # no other kernel would run new code for it


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulator", action="store_true", help="also the Metal and CUDA kernels, simulated"
    )


def run(arguments: argparse.Namespace) -> int:
    print("To report a bug, paste all that follows.")
    print("```", *doctor.machine(), "", sep="\n", flush=True)
    outcomes = []
    for route in variants.routes(arguments.simulator):
        print(f"Relative errors on {TITLES[route.kind]} arrays, with backend={route.backend!r}:")
        for check in itertools.chain(_kernels(route), _beyond_kernels(route)):
            try:
                error = check.error()
                outcomes.append(error <= check.limit)
                found = f"{error:.1e}, {'within' if outcomes[-1] else 'over'} {check.limit:.0e}"
            except Exception as failure:  # whatever it is, it belongs in the report
                outcomes.append(False)
                found = f"{type(failure).__name__}: {str(failure)[:1000]}"
            verdict = "ok  " if outcomes[-1] else "FAIL"
            print(f"{verdict} {check.where:21} {check.title:55} {found}", flush=True)
    print(f"\n{sum(outcomes)} of {len(outcomes)} checks passed", "```", sep="\n")
    return int(not outcomes or not all(outcomes))


def _limit(route: Route, uses_tf32: bool = False) -> float:
    """On a GPU, MLX's own matrix product may keep as few bits as nax does."""
    is_mlx_gpu = route.backend == "mlx" and mk.device.current("mlx").platform != "cpu"
    return 2e-2 if uses_tf32 or is_mlx_gpu else 1e-4


def _kernels(route: Route) -> Iterator[_Check]:
    for op in registry.OPS:
        for case in _cases(route, op):
            sample = case.sample
            signature = validate(Call(op, sample.on(route.kind), sample.options)).signature
            has_gradient = op.no_gradient(signature.specs, signature.options) is None
            for direction in DIRECTIONS if has_gradient else DIRECTIONS[:1]:
                one_way = dataclasses.replace(signature, direction=direction)
                for kernel in variants.kernels(route, one_way):
                    if case.is_for_cpp and kernel.variant != "native":
                        continue
                    limit = _limit(route, kernel.uses_tf32 or case.dtype != "float32")
                    limit = max(limit, op.examples.rounding(sample.options))
                    title = f"{case.title} {case.dtype} {direction}"
                    error = functools.partial(_error_of, route, kernel, sample)
                    yield _Check(f"{route.backend}/{kernel.variant}", title, limit, error)


def _cases(route: Route, op: AnyOp) -> Iterator[_Case]:
    """Kernels have code of their own for 16 bits and for a few tokens. Array forms have none."""
    is_gpu = variants.has_gpu_kernels(route)
    shapes = [("float32", _TOKENS), ("bfloat16", _TOKENS if is_gpu else _FEW_TOKENS)]
    if is_gpu and op.parts:
        shapes += [("float32", _FEW_TOKENS), ("bfloat16", _FEW_TOKENS)]
    for sizes, (dtype, T) in itertools.product(op.examples.small_sizes, shapes):
        words = [op.name, *_particulars(op, sizes), *([] if T == _TOKENS else [f"T={T}"])]
        sample = samples.example(op, _ROWS, T, dtype, sizes)
        yield _Case(" ".join(words), dtype, sample, is_for_cpp=not is_gpu and T != _TOKENS)
    if op in (linear.OP, chosen.OP):
        yield from _products_of_one_row(op)


def _products_of_one_row(op: AnyOp) -> Iterator[_Case]:
    """As in a patched model on a CPU, which has kernels for one token, for two and for a prompt."""
    shapes = [("bfloat16", T) for T in (1, 2, _TOKENS)] + [("float16", T) for T in (1, _FEW_TOKENS)]
    for sizes, (dtype, T) in itertools.product(op.examples.small_sizes, shapes):
        sample = samples.example(op, 1, T, dtype, sizes)
        words = [op.name, *_particulars(op, sizes), f"B=1 T={T}"]
        if sample.options.layout is not None and dtype == "bfloat16":
            sample = sample._replace(options=sample.options._replace(eight_bits=True))
            words.append("8-bit inputs")
        yield _Case(" ".join(words), dtype, sample, is_for_cpp=True)


def _particulars(op: AnyOp, sizes: Mapping[str, int]) -> list[str]:
    """The sizes that tell this example from the op's first."""
    first = op.examples.small_sizes[0]
    return [f"{name}={int(size)}" for name, size in sizes.items() if size != first[name]]


def _error_of(route: Route, kernel: AnyKernel, sample: Sample) -> float:
    op, is_backward = sample.op, kernel.direction == "backward"
    cotangents = sample.cotangents() if is_backward else []
    expected = Expected(sample, cotangents)
    is_masked = bool(op.declared(Role.MASK))
    if is_masked:
        sample = _with_a_masked_token(sample)
        outputs = len(cotangents) - len(op.states)
        cotangents[:outputs] = map(_with_nan, cotangents[:outputs])

    inputs = sample.on(route.kind)
    signature, prepare = validate(Call(op, inputs, sample.options, direction=kernel.direction))
    signature = dataclasses.replace(signature, run_part=plans.part_runner(route.backend))
    given = [convert(x, route.kind) for x in cotangents]
    found = kernel.bind(signature)(prepare(inputs) if prepare else inputs, given)
    wait_for(route.kind, found)

    if not is_backward:
        found = op.examples.decode(namespace(route.kind), found, sample.options)
    kept = read_all(found)
    if is_masked:
        pairs = zip(kept, signature.by_token, strict=True)
        kept = [np.delete(x, _MASKED, 1) if has_tokens else x for x, has_tokens in pairs]
    return expected.error_of_gradients(kept) if is_backward else expected.error_of_results(kept)


def _with_nan(x: HostArray) -> HostArray:
    return np.insert(x, _MASKED, 0 if x.dtype.kind == "i" else np.nan, 1)


def _with_a_masked_token(sample: Sample) -> Sample:
    op = sample.op
    T = op.first(sample.inputs, Role.TOKENS).shape[1]
    mask = np.tile(np.arange(T + 1) != _MASKED, (_ROWS, 1))
    longer = {name: _with_nan(x) for name, x in op.given(sample.inputs, Role.TOKENS).items()}
    changes = longer | dict.fromkeys(op.declared(Role.MASK), mask)
    return sample._replace(inputs=op.replace(sample.inputs, changes))


def _beyond_kernels(route: Route) -> Iterator[_Check]:
    """The public functions that do arithmetic of their own, or join several kernels."""
    for format in _ROUND_TRIPS if variants.has_attention(route) else ():
        stored = functools.partial(_round_trip_error, route, format)
        yield _Check(route.backend, f"KVCache {format} append", _ROUND_TRIPS[format], stored)
        for T in (1, 9):  # decoding has kernels of its own
            attended = functools.partial(_cache_error, route, format, T)
            yield _Check(route.backend, f"KVCache {format} attend T={T}", _limit(route), attended)
    if route.backend == route.kind:
        error = functools.partial(_merge_error, route)
        yield _Check(route.backend, "merge_lora", _limit(route), error)


def _noise(*shapes: Sequence[int]) -> list[HostArray]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def _filled_cache(route: Route, format: str) -> tuple[mk.KVCache, HostArray, HostArray]:
    """A cache, the keys and values that it was given, and those that it holds."""
    k, v = _noise(*[(_ROWS, _TOKENS, 2, 64)] * 2)
    cache = mk.KVCache(_ROWS, 2, 64, format=format, page_size=16, backend=route.backend)
    cache.append(convert(k, route.kind), convert(v, route.kind))
    return cache, np.stack([k, v]), np.stack(read_all(cache.dequantize())).astype(np.float64)


def _round_trip_error(route: Route, format: str) -> float:
    _, given, held = _filled_cache(route, format)
    return relative_error(held, given)


def _cache_error(route: Route, format: str, T: int) -> float:
    """That of attention from T queries on what was stored."""
    cache, _, (keys, values) = _filled_cache(route, format)
    (q,) = _noise((_ROWS, T, 4, 64))
    dense = attention.Inputs(q.astype(np.float64), keys, values)
    wanted, _ = attention.reference(dense, attention.Options(None))
    got: Any = cache.attend(convert(q, route.kind), num_splits=3)
    return relative_error(to_numpy(got), wanted)


def _merge_error(route: Route) -> float:
    weight, a, b = arrays = _noise((9, 64), (5, 64), (9, 5))
    given = [convert(x, route.kind) for x in arrays]
    merged = to_numpy(mk.merge_lora(given[0], given[1], given[2], 0.5))
    return relative_error(merged, weight + 0.5 * b.astype(np.float64) @ a)
