"""A benchmark for every op that carries a state, and our own contenders in it."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlxkernels import device
from mlxkernels.bench import limits
from mlxkernels.bench.harness import Case, Contender, Runner, Settings, Skip, Suite
from mlxkernels.bench.peers import CHECKED_PARTS, PEERS
from mlxkernels.bench.workload import Workload, read_all
from mlxkernels.core import hardware
from mlxkernels.core.arrays import Array, convert, missing, namespace
from mlxkernels.core.errors import UnsupportedError
from mlxkernels.core.op import AnyOp
from mlxkernels.ops.explain import PUBLIC
from mlxkernels.runtime import dispatch, registry
from mlxkernels.runtime.call import AnyCall, Call, Request
from mlxkernels.runtime.validation import validate

_LOOSE_TOLERANCE = 2e-2  # for 16-bit outputs and 11-bit operands, which any peer may use
_COPIES = 12  # of the inputs and outputs, across all contenders


def suites() -> dict[str, Suite]:
    return {
        op.name: Suite(
            {"B": 1, **op.examples.real_sizes}, functools.partial(_cases, op), has_backward=True
        )
        for op in registry.OPS
        if op.states and op.parts is None
    }


def _cases(op: AnyOp, settings: Settings) -> list[Case]:
    lengths = settings.tokens or ([1024] if settings.backward else [1, 1024, 10240])
    limits.require_memory(settings.sizes["B"] * _bytes(op, settings, lengths))
    return [_case(Workload(op, settings, T, CHECKED_PARTS.get(op))) for T in lengths]


def _bytes(op: AnyOp, settings: Settings, lengths: Sequence[int]) -> int:
    """About what one row needs. It also refuses sizes that the op would."""
    token = Workload(op, settings._replace(sizes=settings.sizes | {"B": 1}, backward=True), 1)
    validate(Call(op, token.sample.inputs, token.sample.options))
    size = 2 * sum(x.nbytes for x in token.split(token.arrays)[0])
    total = sum(max(T, 64) * size + 2 * token.state_bytes for T in lengths)
    return _COPIES * (1 + settings.backward) * total


def _case(work: Workload) -> Case:
    op, specs = work.op, work.sample.specs
    peers = [
        Contender(name, False, peer.library, functools.partial(peer.build, work), _LOOSE_TOLERANCE)
        for name, peer in PEERS.get(op, {}).items()
    ]
    token_bytes = sum(x.nbytes for x in work.split(work.arrays)[0])
    result_bytes = sum(x.nbytes for x in op.results(specs, work.sample.options))
    input_bytes = token_bytes // work.calls + work.state_bytes
    output_bytes = (result_bytes - work.state_bytes) // work.calls + work.state_bytes
    flops = work.settings.sizes["B"] * work.tokens * op.examples.flops(specs)
    return Case(
        title=f"T={work.tokens}",
        tokens=work.tokens,
        calls=work.calls,
        flops=3 * flops if work.backward else flops,
        input_bytes=input_bytes,
        output_bytes=output_bytes + input_bytes if work.backward else output_bytes,
        error_of=work.error_of,
        contenders=[*_ours(work), *peers],
    )


def _ours(work: Workload) -> Iterator[Contender]:
    def contender(
        name: str, library: str, build: Callable[[], Runner], uses_tf32: bool = False
    ) -> Contender:
        tolerance = _LOOSE_TOLERANCE if uses_tf32 or work.settings.dtype != "float32" else 1e-4
        return Contender(f"ours, {name}", True, library, build, tolerance)

    if not missing("jax"):
        build = functools.partial(_on_jax, work, _jax_program(work, _public(work)))
        yield contender("JAX arrays, jitted", "jax", build)
        if device.current("jax").platform == "cuda":
            yield contender("XLA alone", "jax", functools.partial(_on_xla, work))
    if missing("mlx"):
        return
    platform, step = hardware.mlx_platform(), work.for_mlx(_public(work))
    yield contender("MLX arrays", "mlx", lambda: work.mlx_runner(step))
    if work.calls > 1:
        yield contender("evaluated at each step", "mlx", lambda: work.mlx_runner(step, True))
    if work.backward:
        compiled = namespace("mlx").compile(step)
        yield contender(
            "under mx.compile", "mlx", lambda: work.mlx_runner(compiled), platform == "cuda"
        )
    else:
        plain = _public(work, backend="mlx")
        yield contender("plain MLX ops", "mlx", lambda: work.mlx_runner(plain), platform != "cpu")
    rows = registry.backend("metal").rows(work.op, "forward") if platform == "metal" else []
    for row in rows if len(rows) > 1 else []:
        build = functools.partial(_on_metal, work, row.variant)
        yield contender(f"Metal {row.variant}", "mlx", build, row.uses_tf32)


def _public(work: Workload, **options: object) -> Callable[..., tuple[Array, ...]]:
    """The op's public function, as a function of the workload's arrays."""
    function, names = PUBLIC[work.op.name], list(map(work.op.argument, work.names))
    keywords = {**work.op.examples.keywords, **options}
    return lambda *arrays: function(**dict(zip(names, arrays, strict=True)), **keywords)


def _call_of(work: Workload, backend: str, variant: str, *arrays: Array) -> AnyCall:
    request = Request(variant, f"the {variant} contender", is_required=True)
    return Call(work.op, work.inputs(arrays), work.sample.options, backend, request)


def _on_xla(work: Workload) -> Runner:
    call = functools.partial(_call_of, work, "jax", "xla")
    return _on_jax(work, _jax_program(work, lambda *arrays: dispatch.run(call(*arrays))))


def _on_metal(work: Workload, variant: str) -> Runner:
    call = functools.partial(_call_of, work, "metal", variant)
    try:
        dispatch.explain(call(*work.converted("mlx")))
    except UnsupportedError as reason:
        raise Skip(str(reason)) from None
    return work.mlx_runner(work.for_mlx(lambda *arrays: dispatch.run(call(*arrays))))


def _on_jax(work: Workload, program: Callable[..., Any]) -> Runner:
    arrays, cotangents = work.converted("jax"), tuple(convert(x, "jax") for x in work.cotangents)
    wait = importlib.import_module("jax").block_until_ready
    return Runner(lambda: wait(program(arrays, cotangents)), read_all)


def _jax_program(work: Workload, op: Callable[..., tuple[Array, ...]]) -> Callable[..., Any]:
    jax = importlib.import_module("jax")

    def decode(arrays: Sequence[Array]) -> tuple[Array, ...]:
        sequence, parameters, first = work.split(arrays)

        def step(states: Sequence[Array], token: Sequence[Array]) -> tuple[Any, Any]:
            results = op(*(x[:, None] for x in token), *parameters, *states)
            return results[-len(first) :], [y[:, 0] for y in results[: -len(first)]]

        last, outputs = jax.lax.scan(step, tuple(first), [x.swapaxes(0, 1) for x in sequence])
        return *(y.swapaxes(0, 1) for y in outputs), *last

    def program(arrays: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array, ...]:
        if not work.backward:
            return decode(arrays) if work.calls > 1 else op(*arrays)
        results, pull_back = jax.vjp(op, *arrays)
        return *results, *pull_back(cotangents)

    return jax.jit(program)
