"""Time each op's variants on this chip, and save the winners for the automatic choice."""

import argparse
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence

from mlxkernels.bench import harness, variants
from mlxkernels.bench.harness import Case, Contender, Result, Runner, Settings
from mlxkernels.bench.peers import STOCK, peers_of
from mlxkernels.bench.variants import Route
from mlxkernels.bench.workload import Workload, read_all
from mlxkernels.cli.arguments import CommandError, positive
from mlxkernels.core import hardware
from mlxkernels.core.arrays import Array, HostArray, convert
from mlxkernels.core.kernel import AnyKernel
from mlxkernels.core.op import Results
from mlxkernels.runtime import dispatch, plans, registry, tuning
from mlxkernels.runtime.call import Call
from mlxkernels.runtime.validation import Validated, validate

_MARGIN = 0.95  # stock mlx-lm takes a call back only if it is more than 5% faster


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=positive, nargs="+", default=[1, 8, 32, 128, 1024], metavar="T")
    add("--rounds", type=positive, default=5, help="turns for each variant (default 5)")


def run(arguments: argparse.Namespace) -> int:
    if max(arguments.tokens) > 8192:
        raise CommandError(f"--tokens goes up to 8192, not {max(arguments.tokens)}.")
    route = Route("metal", "mlx") if variants.on_metal() else Route("jax", "jax")
    if route not in variants.routes():
        raise CommandError("without JAX or Metal each op has one kernel, so there is no choice.")
    winners: tuning.Table = {}
    for work in _workloads(route, sorted(set(arguments.tokens))):
        checked = _one_call(work, route)
        contenders = list(_contenders(work, route, checked))
        if len(contenders) > 1:
            case = Case("", work.tokens, work.calls, 0, 0, 0, work.error_of, contenders)
            results = harness.measure([case], arguments.rounds, lambda text, done: None)
            name = tuning.key(route.backend, checked.signature)
            print(f"{name}, T={work.tokens}: {', '.join(map(_describe, results))}", flush=True)
            winners.setdefault(name, []).extend(_winner(work.tokens, results))
    try:
        print(f"Saved for {hardware.mlx_chip()} in {tuning.save(winners)}")
    except OSError as error:
        raise CommandError(f"cannot save: {error}. MLXKERNELS_TUNING names another file.") from None
    plans.forget()
    return 0


def _workloads(route: Route, lengths: Sequence[int]) -> Iterator[Workload]:
    """The recurrent ops at a real layer's sizes. Off Metal, only the plain float32 forward pass."""
    on_metal = route.backend == "metal"
    dtypes, passes = (
        (["float32", "bfloat16"], [False, True]) if on_metal else (["float32"], [False])
    )
    for op in registry.OPS:
        forms = [{}, *op.examples.other_forms] if on_metal else [{}]
        for form, dtype, backward, T in itertools.product(forms, dtypes, passes, lengths):
            if op.states and op.parts is None and (T > 1 or not backward):
                settings = Settings({"B": 1, **op.examples.real_sizes, **form}, [], dtype, backward)
                yield Workload(op, settings, T, peers_of(op).checked_part)


def _one_call(work: Workload, route: Route) -> Validated:
    sequence, parameters, states = work.split(work.converted(route.kind))
    inputs = work.inputs([*(x[:, : work.tokens] for x in sequence), *parameters, *states])
    checked = validate(Call(work.op, inputs, work.sample.options))
    if not work.backward:
        return checked
    return checked._replace(signature=dataclasses.replace(checked.signature, direction="backward"))


def _contenders(work: Workload, route: Route, checked: Validated) -> Iterator[Contender]:
    """None counts as ours, so that a kernel which fails here is passed over."""
    for kernel in variants.kernels(route, checked.signature):
        if not (kernel.uses_tf32 and work.settings.dtype == "float32"):  # it would lose bits
            build = functools.partial(_runner, work, kernel, checked)
            yield Contender(kernel.variant, False, route.kind, build, 2e-2)
    # The patch can hand a call back only where mlx-lm has a kernel.
    peers = peers_of(work.op)
    if route.backend == "metal" and work.tokens <= peers.stock_kernel_tokens and not work.backward:
        yield Contender(
            STOCK, False, "mlx", functools.partial(peers.by_name[STOCK].build, work), 2e-2
        )


def _runner(work: Workload, kernel: AnyKernel, checked: Validated) -> Runner:
    signature, prepare = checked
    arrays, bound = work.converted(signature.kind), kernel.bind(signature)
    sequence, parameters, states = work.split(arrays)
    cotangents = [convert(x, signature.kind) for x in work.cotangents]
    waiting = variants.waiting(signature.kind, bound)

    def prepared(given: Sequence[Array]) -> object:
        return work.inputs(given) if prepare is None else prepare(work.inputs(given))

    def step(*given: Array) -> Results:
        tokens, carried = given[: len(sequence)], given[len(sequence) :]
        return waiting(prepared([*tokens, *parameters, *carried]), cotangents)

    if signature.kind == "mlx" and not work.backward:  # it is timed as mlx-lm's kernel is
        return work.mlx_runner(lambda *given: bound(prepared(given)))
    if not work.backward:
        return work.runner(step, sequence, states)

    def read(gradients: Results) -> list[HostArray]:
        inputs = work.inputs(arrays)
        results = dispatch.run(Call(work.op, inputs, work.sample.options, backend="mlx"))
        by_name = dict(zip(work.op.differentiable(inputs), gradients, strict=True))
        return read_all([*results, *(by_name[name] for name in work.names)])

    return Runner(lambda: step(*sequence, *states), read)


def _describe(result: Result) -> str:
    time = f"{statistics.median(result.seconds) * 1e3:.3g} ms" if result.seconds else result.note
    return f"{result.contender.name} {time}"


def _winner(tokens: int, results: Sequence[Result]) -> list[tuning.Winner]:
    """Only what gave the right result has been timed."""
    times = {x.contender.name: statistics.median(x.seconds) for x in results if x.seconds}
    stock = times.pop(STOCK, float("inf"))
    if not times:
        return []
    best = min(times, key=times.__getitem__)
    return [tuning.Winner(tokens, best, stock < _MARGIN * times[best])]
