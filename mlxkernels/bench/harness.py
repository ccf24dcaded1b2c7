"""Checks contenders, then times them in turns, so that all meet the same machine."""

import contextlib
import importlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from rich.console import Console
from rich.table import Column, Table

from mlxkernels import device
from mlxkernels.core.arrays import HostArray

_MIN_ROUNDS = 3
_SECONDS_EACH = 4.0  # after _MIN_ROUNDS, a contender that has used this much sits out
_SLOW_SECONDS = 5.0  # a contender that takes longer is timed once, as its memory is measured
_SETTLE_SECONDS = 0.05  # lets the last contender's threads stop spinning

T = TypeVar("T")
Row: TypeAlias = dict[str, Any]


class Skip(Exception):
    """A contender cannot take this workload."""


class Wrong(Exception):
    """One of our own results failed its check, so nothing is timed."""


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Skip(str(error)) from None


def note(text: str) -> None:
    Console(stderr=True, highlight=False, markup=False).print(text)


def in_turns(runs: Sequence[Callable[[], T]], rounds: int) -> list[tuple[T, ...]]:
    """What each run gave in each round. They take turns, so that all meet the same machine."""
    return list(zip(*([run() for run in runs] for _ in range(rounds)), strict=True))


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    _outputs = run()  # freed only once the clock has been read
    return time.perf_counter() - start


def show_table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column holds names, and the others figures."""
    figures = (Column(heading, justify="right") for heading in headings[1:])
    table = Table(Column(headings[0], no_wrap=True), *figures, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console.print()
    console.print(table)


class Runner(NamedTuple):
    run: Callable[[], Any]  # returns once the work is done
    read: Callable[[Any], Sequence[HostArray]]  # the results as NumPy arrays, in our layout
    context: Callable[[], Any] = contextlib.nullcontext  # around each run, and not timed


class Contender(NamedTuple):
    name: str
    ours: bool
    library: str | None  # "mlx" or "jax" if it runs on that one's device; None for the CPU
    build: Callable[[], Runner]
    tolerance: float


class Case(NamedTuple):
    """One workload. A run makes `calls` calls, and every figure is for one call."""

    title: str
    tokens: int
    calls: int
    flops: int
    input_bytes: int
    output_bytes: int
    error_of: Callable[[Sequence[HostArray]], float]
    contenders: Sequence[Contender]

    def only(self, words: Sequence[str]) -> "Case":
        """Keeps the contenders whose names hold one of these words, if there are any words."""
        kept = [c for c in self.contenders if not words or any(word in c.name for word in words)]
        return self._replace(contenders=kept)


class Settings(NamedTuple):
    sizes: dict[str, int]
    tokens: Sequence[int]  # empty for the suite's own lengths
    dtype: str
    backward: bool
    model: str | None = None  # a checkpoint, in place of a suite's own random model
    only: Sequence[str] = ()  # parts of the names of what is to be timed
    llama_bench: Sequence[str] = ()  # programs of llama.cpp and its forks


class Suite(NamedTuple):
    sizes: dict[str, int]
    cases: Callable[[Settings], Sequence[Case]] = lambda _: []
    facts: Callable[[Settings], dict[str, Any]] = lambda _: {}  # figures that are not times
    has_backward: bool = False
    # From the settings and the rounds, a table that the suite measures in its own way.
    rows: Callable[[Settings, int], list[Row]] | None = None
    show_rows: Callable[[list[Row], Console], None] = lambda rows, console: None


@dataclass
class Result:
    case: Case
    contender: Contender
    status: str = "ok"  # or "skipped" or "wrong"
    note: str = ""
    error: float | None = None
    peak_bytes: int | None = None  # above what was in use before the call
    seconds: list[float] = field(default_factory=list)


def measure(
    cases: Sequence[Case], rounds: int, progress: Callable[[str, float], None]
) -> list[Result]:
    """`progress` is told what is running and the share that is done."""
    results = [Result(case, contender) for case in cases for contender in case.contenders]
    steps, ready = len(results) * (rounds + 2), []
    for index, result in enumerate(results):
        progress(f"checking {result.contender.name}, {result.case.title}", 2 * index / steps)
        if runner := _admit(result):
            ready.append((index, result, runner))

    for round_ in range(rounds):
        for index, result, runner in ready:
            if round_ >= _MIN_ROUNDS and sum(result.seconds) * result.case.calls > _SECONDS_EACH:
                continue
            done = (len(results) * (round_ + 2) + index) / steps
            progress(f"timing {result.contender.name}, {result.case.title}", done)
            with runner.context():
                time.sleep(_SETTLE_SECONDS)
                result.seconds.append(seconds_of(runner.run) / result.case.calls)
    return results


def _admit(result: Result) -> Runner | None:
    """Checks the contender's results and measures its memory. None if it takes no turns."""
    contender = result.contender
    try:
        runner = contender.build()
        with runner.context():
            outputs = runner.read(runner.run())
        error = result.case.error_of(outputs)
        del outputs
    except (Skip, ImportError) as reason:
        result.status, result.note = "skipped", str(reason)
        return None
    except Exception as failure:
        if contender.ours:
            raise
        result.status, result.note = "skipped", f"it failed: {failure}"[:200]
        return None
    result.error = error if math.isfinite(error) else None
    if not error <= contender.tolerance:
        result.status, result.note = "wrong", f"off by {error:.1e}, so not timed"
        return None

    # A new runner, since the first may keep an arena that would hide its memory.
    runner = contender.build()
    of = contender.library or np.empty(0)
    with runner.context():
        device.empty_cache()
        resets, before = device.reset_peak_memory(of), device.peak_memory(of)
        seconds = seconds_of(runner.run)
    if resets:
        result.peak_bytes = device.peak_memory(of) - before
    if seconds < _SLOW_SECONDS:
        return runner
    result.seconds.append(seconds / result.case.calls)
    return None
