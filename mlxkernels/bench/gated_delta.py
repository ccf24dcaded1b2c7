"""The gated delta rule's workloads, and our own contenders."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlxkernels import _arrays, _platform
from mlxkernels._arrays import Array
from mlxkernels._errors import UnsupportedError
from mlxkernels._explain import explain
from mlxkernels.bench import gated_delta_peers as peers
from mlxkernels.bench.gated_delta_workload import Shape, Workload, read_all
from mlxkernels.bench.harness import Case, Contender, Runner, Skip
from mlxkernels.ops.gated_delta import gated_delta_update

_ROUGH = 2e-2  # for 16-bit outputs and 11-bit operands, which any peer may use


def case(shape: Shape, tokens: int, only: Sequence[str] = ()) -> Case:
    """`only` keeps the contenders whose names hold one of these words."""
    work = Workload(shape, tokens)
    contenders = [
        *_ours(work),
        Contender("mx.fast", False, "mlx", lambda: peers.mx_fast(work), _ROUGH),
        Contender("mlx-lm", False, "mlx", lambda: peers.mlx_lm(work), _ROUGH),
        Contender("onnxruntime", False, None, lambda: peers.onnxruntime(work), _ROUGH),
        Contender("transformers", False, None, lambda: peers.transformers(work), _ROUGH),
    ]
    B, _, Hv, Dk, Dv = shape[:5]
    *sequence, state = work.arrays
    input_bytes = sum(x.nbytes for x in sequence) // work.calls + state.nbytes
    return Case(
        title=f"T={tokens}",
        tokens=tokens,
        calls=work.calls,
        flops=(18 if shape.backward else 6) * B * tokens * Hv * Dk * Dv,
        input_bytes=input_bytes,
        output_bytes=sequence[2].nbytes // work.calls + state.nbytes + shape.backward * input_bytes,
        error_of=work.error_of,
        contenders=[c for c in contenders if not only or any(word in c.name for word in only)],
    )


def _ours(work: Workload) -> Iterator[Contender]:
    def tolerance(rough: bool) -> float:
        return _ROUGH if rough or work.shape.dtype != "float32" else 1e-4

    def on_mlx(name: str, rough: bool = False, compiled: bool = False, **options: Any) -> Contender:
        op = work.for_mlx(functools.partial(gated_delta_update, **options))
        op = _arrays.namespace("mlx").compile(op) if compiled else op

        def build() -> Runner:
            try:
                explain(gated_delta_update, *work.converted("mlx"), **options)
            except UnsupportedError as reason:
                raise Skip(str(reason)) from None
            return work.mlx_runner(op)

        return Contender(f"ours, {name}", True, "mlx", build, tolerance(rough))

    if not _arrays.missing("jax"):
        build = functools.partial(_on_jax, work, _jax_program(work))
        yield Contender("ours, JAX arrays, jitted", True, "jax", build, tolerance(False))
    if _arrays.missing("mlx"):
        return
    platform = _platform.of_mlx()
    yield on_mlx("MLX arrays")
    if work.shape.backward:
        yield on_mlx("under mx.compile", platform != "cpu", compiled=True)
    else:
        yield on_mlx("plain MLX ops", platform != "cpu", backend="mlx")
    if platform == "metal":
        for variant, size in (("sequential", 1), ("simdgroup", 8), ("nax", 16)):
            yield on_mlx(f"Metal {variant}", size == 16, backend="metal", chunk_size=size)


def _on_jax(work: Workload, program: Callable[..., Any]) -> Runner:
    arrays, wait = work.converted("jax"), importlib.import_module("jax").block_until_ready
    return Runner(lambda: wait(program(*arrays)), read_all)


def _jax_program(work: Workload) -> Callable[..., Any]:
    jax = importlib.import_module("jax")

    def step(state: Array, token: Sequence[Array]) -> tuple[Array, Array]:
        q, k, v, gamma, beta = (x[:, None] for x in token)
        y, state = gated_delta_update(q, k, v, gamma, beta, state)
        return state, y[:, 0]

    def decode(*arrays: Array) -> tuple[Array, ...]:
        state, y = jax.lax.scan(step, arrays[5], [x.swapaxes(0, 1) for x in arrays[:5]])
        return y.swapaxes(0, 1), state

    def train(*arrays: Array) -> tuple[Array, ...]:
        results, pull_back = jax.vjp(gated_delta_update, *arrays)
        return *results, *pull_back((arrays[2], arrays[5]))

    return jax.jit(
        train if work.shape.backward else decode if work.calls > 1 else gated_delta_update
    )
