"""Time each op's variants on this chip, and save the winners for the automatic choice."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence

from mlxkernels import _samples, _tuning
from mlxkernels._arrays import Array, dtype_name
from mlxkernels._call import Call
from mlxkernels._dispatch import Explanation
from mlxkernels._explain import validated
from mlxkernels.bench import harness, recurrences, variants
from mlxkernels.bench.harness import Case, Contender, Result, Runner, Settings
from mlxkernels.bench.workload import Workload, read_all
from mlxkernels.cli.arguments import CommandError, positive

_STOCK = "mlx-lm"
_MARGIN = 0.95  # stock mlx-lm takes a call back only if it saves a twentieth


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=positive, nargs="+", default=[1, 8, 32, 128, 1024], metavar="T")
    add("--rounds", type=positive, default=5, help="turns for each variant (default 5)")


def run(arguments: argparse.Namespace) -> int:
    if max(arguments.tokens) > 8192:
        raise CommandError(f"--tokens goes up to 8192, not {max(arguments.tokens)}.")
    backend = "metal" if variants.on_metal() else "jax"
    if backend not in variants.backends():
        raise CommandError(
            "plain MLX ops are all that can run here, so there is nothing to choose."
        )
    winners: _tuning.Table = {}
    for work in _workloads(backend, sorted(set(arguments.tokens))):
        call = _call(work, backend)
        contenders = list(_contenders(work, backend, call))
        if len(contenders) > 1:
            case = Case("", work.tokens, work.calls, 0, 0, 0, work.error_of, contenders)
            results = harness.measure([case], arguments.rounds, lambda text, done: None)
            name, times = _tuning.key(backend, call), ", ".join(map(_describe, results))
            print(f"{name}, T={work.tokens}: {times}", flush=True)
            winners.setdefault(name, []).extend(_winner(work.tokens, results))
    try:
        print(f"Saved for {_tuning.chip()} in {_tuning.save(winners)}")
    except OSError as error:
        raise CommandError(f"cannot save: {error}. MLXKERNELS_TUNING names another file.") from None
    return 0


def _workloads(backend: str, lengths: Sequence[int]) -> Iterator[Workload]:
    """At a real layer's sizes. Off Metal, only float32 and scalar decay are timed."""
    on_metal = backend == "metal"
    for op, (_, sizes) in _samples.MAKERS.items():
        decays = [{"per_key": 0}, {"per_key": 1}][: 1 + on_metal] if "per_key" in sizes else [{}]
        dtypes = ["float32", "bfloat16"][: 1 + on_metal]
        for decay, dtype, backward, T in itertools.product(decays, dtypes, (False, True), lengths):
            if not backward or (on_metal and T > 1):
                yield Workload(op, Settings({"B": 1} | sizes | decay, [], dtype, backward), T)


def _call(work: Workload, backend: str, arrays: Sequence[Array] = ()) -> Call:
    given = work.converted(variants.backends()[backend])
    arrays = arrays or [
        x[:, : work.tokens] if i < work.per_token else x for i, x in enumerate(given)
    ]
    call = validated(work.sample.op, **work.sample.keywords(*arrays))
    return call._replace(cotangents=work.cotangents(arrays)) if work.backward else call


def _contenders(work: Workload, backend: str, call: Call) -> Iterator[Contender]:
    library = variants.backends()[backend]
    for chosen in variants.of(backend, call):
        if chosen.variant != "nax" or dtype_name(call.inputs[0]) != "float32":  # it would lose bits
            # Not "ours", so that a kernel which fails here is passed over.
            yield Contender(
                chosen.variant, False, library, functools.partial(_runner, work, chosen), 2e-2
            )
    # The patch can hand a call back only where mlx-lm has a kernel.
    has_kernel = call.op == "gated_delta_update" or (call.op == "ssd" and work.tokens == 1)
    if backend == "metal" and has_kernel and not work.backward:
        yield Contender(
            _STOCK,
            False,
            "mlx",
            functools.partial(recurrences.PEERS[call.op][_STOCK][1], work),
            2e-2,
        )


def _runner(work: Workload, chosen: Explanation) -> Runner:
    arrays = work.converted(variants.backends()[chosen.backend])
    if work.backward:
        call = _call(work, chosen.backend)

        def read(gradients: dict[str, Array]) -> list[Array]:
            forward = call._replace(cotangents=())
            results = variants.run(forward, Explanation("mlx", "ops", "")).values()
            return read_all([*results, *(gradients[name] for name in work.sample.arrays)])

        return Runner(lambda: variants.run(call, chosen), read)

    def step(*given: Array) -> Sequence[Array]:
        call = _call(work, chosen.backend, [*given[:-1], *arrays[work.per_token : -1], given[-1]])
        return list(variants.run(call, chosen).values())

    return work.runner(step, arrays[: work.per_token], arrays[-1])


def _describe(result: Result) -> str:
    time = f"{statistics.median(result.seconds) * 1e3:.3g} ms" if result.seconds else result.note
    return f"{result.contender.name} {time}"


def _winner(tokens: int, results: Sequence[Result]) -> list[_tuning.Winner]:
    """Only what gave the right result has been timed."""
    times = {x.contender.name: statistics.median(x.seconds) for x in results if x.seconds}
    stock = times.pop(_STOCK, float("inf"))
    if not times:
        return []
    best = min(times, key=times.__getitem__)
    return [_tuning.Winner(tokens, best, stock < _MARGIN * times[best])]
