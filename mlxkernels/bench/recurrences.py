"""The benchmarks of the four recurrent ops, and our own contenders in them."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlxkernels import _arrays, _platform, _samples
from mlxkernels._arrays import Array
from mlxkernels._errors import UnsupportedError
from mlxkernels._explain import explain
from mlxkernels.bench import gated_delta_peers, limits, mamba_peers
from mlxkernels.bench.harness import Case, Contender, Runner, Settings, Skip, Suite
from mlxkernels.bench.workload import Workload, read_all

_ROUGH = 2e-2  # for 16-bit outputs and 11-bit operands, which any peer may use
_COPIES = 12  # of the inputs and outputs, across all contenders
PEERS = {"gated_delta_update": gated_delta_peers.PEERS, **mamba_peers.PEERS}


def _cases(op: str, settings: Settings) -> list[Case]:
    lengths = settings.tokens or ([1024] if settings.backward else [1, 1024, 10240])
    limits.require_memory(settings.sizes["B"] * _bytes(op, settings, lengths))
    return [_case(op, Workload(op, settings, tokens)) for tokens in lengths]


def _bytes(op: str, settings: Settings, lengths: Sequence[int]) -> int:
    """For one row. It also refuses sizes that the op would."""
    token = Workload(
        op, settings._replace(sizes=settings.sizes | {"B": 1}, backward=True), 1
    ).sample
    explain(op, **token.keywords(*token.arrays.values()))
    size = 2 * sum(x.nbytes for x in token.tokens.values())
    total = sum(max(T, 64) * size + 2 * token.state.nbytes for T in lengths)
    return _COPIES * (1 + settings.backward) * total


def _case(op: str, work: Workload) -> Case:
    peers = [
        Contender(name, False, library, functools.partial(build, work), _ROUGH)
        for name, (library, build) in PEERS[op].items()
    ]
    sample = work.sample
    input_bytes = sum(x.nbytes for x in sample.tokens.values()) // work.calls + sample.state.nbytes
    y_bytes = sample.tokens[sample.like_y].nbytes // work.calls
    return Case(
        title=f"T={work.tokens}",
        tokens=work.tokens,
        calls=work.calls,
        flops=(3 if work.backward else 1) * len(sample.state) * work.tokens * sample.flops,
        input_bytes=input_bytes,
        output_bytes=y_bytes + sample.state.nbytes + work.backward * input_bytes,
        error_of=work.error_of,
        contenders=[*_ours(work), *peers],
    )


def _ours(work: Workload) -> Iterator[Contender]:
    def tolerance(rough: bool) -> float:
        return _ROUGH if rough or work.settings.dtype != "float32" else 1e-4

    def on_mlx(name: str, rough: bool = False, compiled: bool = False, **options: Any) -> Contender:
        op = work.for_mlx(_positional(work, **options))
        op = _arrays.namespace("mlx").compile(op) if compiled else op

        def build() -> Runner:
            try:
                explain(work.sample.op, **work.sample.keywords(*work.converted("mlx")), **options)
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
    if work.backward:
        yield on_mlx("under mx.compile", platform != "cpu", compiled=True)
    else:
        yield on_mlx("plain MLX ops", platform != "cpu", backend="mlx")
    if platform == "metal" and "Hk" in work.settings.sizes:
        for variant, size in (("sequential", 1), ("simdgroup", 8), ("nax", 16)):
            yield on_mlx(f"Metal {variant}", size == 16, backend="metal", chunk_size=size)


def _positional(work: Workload, **options: Any) -> Callable[..., tuple[Array, ...]]:
    op, names, options = (
        work.sample.op,
        list(work.sample.arrays),
        {**work.sample.options, **options},
    )
    return lambda *arrays: op(**dict(zip(names, arrays, strict=True)), **options)


def _on_jax(work: Workload, program: Callable[..., Any]) -> Runner:
    arrays, wait = work.converted("jax"), importlib.import_module("jax").block_until_ready
    return Runner(lambda: wait(program(*arrays)), read_all)


def _jax_program(work: Workload) -> Callable[..., Any]:
    jax, op = importlib.import_module("jax"), _positional(work)

    def decode(*arrays: Array) -> tuple[Array, ...]:
        def step(state: Array, token: Sequence[Array]) -> tuple[Array, Array]:
            y, state = op(*(x[:, None] for x in token), *arrays[work.per_token : -1], state)
            return state, y[:, 0]

        tokens = [x.swapaxes(0, 1) for x in arrays[: work.per_token]]
        state, y = jax.lax.scan(step, arrays[-1], tokens)
        return y.swapaxes(0, 1), state

    def train(*arrays: Array) -> tuple[Array, ...]:
        results, pull_back = jax.vjp(op, *arrays)
        return *results, *pull_back(work.cotangents(arrays))

    return jax.jit(train if work.backward else decode if work.calls > 1 else op)


SUITES = {
    op: Suite({"B": 1, **sizes}, functools.partial(_cases, op), has_backward=True)
    for op, (_, sizes) in _samples.MAKERS.items()
}
