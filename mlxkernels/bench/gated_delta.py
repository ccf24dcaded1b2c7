"""The gated delta rule's workloads, and our own contenders."""

import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlxkernels import _arrays, _platform
from mlxkernels._arrays import Array, Kind
from mlxkernels._errors import UnsupportedError
from mlxkernels._explain import explain
from mlxkernels.bench import gated_delta_peers as peers
from mlxkernels.bench.gated_delta_workload import Shape, Workload
from mlxkernels.bench.harness import Case, Contender, Runner, Skip
from mlxkernels.ops.gated_delta import gated_delta_update

_ROUGH = 1e-2  # for 16-bit outputs and 11-bit operands, which any peer may use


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
    return Case(
        title=f"T={tokens}",
        tokens=tokens,
        calls=work.calls,
        flops=6 * B * tokens * Hv * Dk * Dv,
        input_bytes=sum(x.nbytes for x in sequence) // work.calls + state.nbytes,
        output_bytes=sequence[2].nbytes // work.calls + state.nbytes,
        error_of=work.error_of,
        contenders=[c for c in contenders if not only or any(word in c.name for word in only)],
    )


def _ours(work: Workload) -> Iterator[Contender]:
    def contender(name: str, kind: Kind, rough: bool = False, **options: Any) -> Contender:
        tolerance = _ROUGH if rough or work.shape.dtype != "float32" else 1e-4
        build = functools.partial(_runner, work, kind, options)
        return Contender(f"ours, {name}", True, kind, build, tolerance)

    if not _arrays.missing("jax"):
        yield contender("JAX arrays, jitted", "jax")
    if not _arrays.missing("mlx"):
        yield contender("MLX arrays", "mlx")
        on_gpu = _platform.of_mlx() != "cpu"
        yield contender("plain MLX ops", "mlx", on_gpu, backend="mlx")
        if _platform.of_mlx() == "metal":
            for variant, size in (("sequential", 1), ("simdgroup", 8), ("nax", 16)):
                yield contender(
                    f"Metal {variant}", "mlx", size == 16, backend="metal", chunk_size=size
                )


def _runner(work: Workload, kind: Kind, options: dict[str, Any]) -> Runner:
    if kind == "jax":
        *sequence, state = work.converted("jax")
        program, wait = _jitted(work.calls > 1), importlib.import_module("jax").block_until_ready
        return Runner(
            lambda: wait(program(sequence, state)), lambda out: list(map(np.asarray, out))
        )
    try:
        explain(gated_delta_update, *work.converted(kind), **options)
    except UnsupportedError as reason:
        raise Skip(str(reason)) from None
    return work.mlx_runner(functools.partial(gated_delta_update, **options))


@functools.cache
def _jitted(decoding: bool) -> Any:
    jax = importlib.import_module("jax")

    def step(state: Array, token: Sequence[Array]) -> tuple[Array, Array]:
        q, k, v, gamma, beta = (x[:, None] for x in token)
        y, state = gated_delta_update(q, k, v, gamma, beta, state)
        return state, y[:, 0]

    def program(sequence: Sequence[Array], state: Array) -> tuple[Array, Array]:
        if not decoding:
            q, k, v, gamma, beta = sequence
            return gated_delta_update(q, k, v, gamma, beta, state)
        state, y = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in sequence])
        return y.swapaxes(0, 1), state

    return jax.jit(program)
