"""Races the kernels that fit a call: at its first use on Metal, or for `mlxkernels tune`."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from time import perf_counter
from typing import NamedTuple, TypeVar

from mlxkernels.core import build_cache, environment, hardware, versions
from mlxkernels.core.kernel import AnyKernel, AnySignature
from mlxkernels.core.op import Role
from mlxkernels.runtime import timing

T = TypeVar("T")

_LENGTHS = (1, 8, 64)  # calls of up to so many tokens share a winner
_SHORT_TOKENS = 8
_SHORT_CALLS = 16  # in a row, so that waiting for the GPU is a small part of the time
_ROUNDS = 5
_MARGIN = 0.95  # a kernel displaces an earlier one only if it is more than 5% faster
_HOPELESS = 2.0  # a kernel that takes this many times as long as the best is not timed again
_RACE_SECONDS = 0.15  # after which a race starts no further round
_BUDGET_SECONDS = 0.8  # of a process: so much for short calls, and as much again for long ones
_PACKAGES = ("mlxkernels", "mlx", "mlx-lm")  # a new version of one is raced anew

# `mlxkernels tune` sets it. A race then has so many rounds and no time limit, and it is run even
# if an earlier process has saved its winner.
tuning_rounds = ContextVar("tuning_rounds", default=0)


class Outcome(NamedTuple):
    """Of a race that this process has needed."""

    call: str
    winner: str | None  # None if no time was left for the race
    seconds: dict[str, float]  # of a call, by kernel. An earlier process's winner comes with none


_lock = threading.RLock()
_outcomes: dict[str, Outcome] = {}


def outcomes() -> list[Outcome]:
    with _lock:
        return list(_outcomes.values())


@dataclasses.dataclass
class _Budget:
    """The time that races have taken. One may start inside another, for a part of its op."""

    spent: float = 0.0
    started: float | None = None

    def is_used_up(self) -> bool:
        running = 0.0 if self.started is None else perf_counter() - self.started
        return self.spent + running >= _BUDGET_SECONDS and not tuning_rounds.get()

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        if self.started is not None:
            yield
            return
        self.started = perf_counter()
        try:
            yield
        finally:
            self.spent, self.started = self.spent + perf_counter() - self.started, None


@functools.cache
def _budget(is_short: bool) -> _Budget:
    """A model reads its prompt first, which must leave time for the races of decoding."""
    return _Budget()


def renew_budget() -> None:
    """For a benchmark of several models, each of which a user would run in a process of its own."""
    _budget.cache_clear()


def winner(
    kernels: Sequence[AnyKernel], signature: AnySignature, is_right: Callable[[AnyKernel], bool]
) -> AnyKernel | None:
    """The fastest of these kernels, or None if they were not timed.

    The first of them is the one that would run otherwise. `is_right` is the check at first use,
    which may have to compile a kernel.
    """
    op, specs = signature.op, signature.specs
    if len(kernels) < 2 or not environment.autotune_enabled():
        return None
    if op.given(specs, Role.OFFSETS) or not op.first(specs, Role.TOKENS).size:
        return None
    timed = timing.shortened(signature)
    by_name, key = {kernel.variant: kernel for kernel in kernels}, _key(kernels, timed)
    with _lock:
        if key not in _outcomes or _outcomes[key].winner is None:
            _outcomes[key] = Outcome(_title(timed), *_decide(key, kernels, timed, is_right))
        name = _outcomes[key].winner
    return by_name[name] if name is not None and is_right(by_name[name]) else None


def _decide(
    key: str,
    kernels: Sequence[AnyKernel],
    signature: AnySignature,
    is_right: Callable[[AnyKernel], bool],
) -> tuple[str | None, dict[str, float]]:
    """The saved winner, or else that of a race, with its times."""
    saved = None if tuning_rounds.get() else _saved(key)
    if saved in [kernel.variant for kernel in kernels]:
        return saved, {}
    budget = _budget(signature.mean_length <= _SHORT_TOKENS)
    if budget.is_used_up():
        return None, {}
    is_right(kernels[0])  # it would be compiled and checked without a race too
    with budget.charged():
        times = _race(kernels, signature, is_right, budget)
    leader = fastest(times) if times else None
    if leader is not None and not budget.is_used_up():  # or else some kernel may have had no turn
        _save(key, leader)
    return leader, {name: seconds for name, seconds in times.items() if seconds < math.inf}


def fastest(times: Mapping[T, float]) -> T:
    """They stand in the order of preference, and only a clearly faster one moves ahead."""
    leader, *others = times
    for other in others:
        if times[other] < _MARGIN * times[leader]:
            leader = other
    return leader


def _race(
    kernels: Sequence[AnyKernel],
    signature: AnySignature,
    is_right: Callable[[AnyKernel], bool],
    budget: _Budget,
) -> dict[str, float]:
    """The kernels take turns. Each that is right gets its best time, in their order."""
    blanks = timing.Blanks.of(signature)
    runs: dict[str, timing.Runner] = {}
    for kernel in kernels:
        if (len(runs) < 2 or not budget.is_used_up()) and is_right(kernel):
            with contextlib.suppress(Exception):  # an upstream kernel may fail in any way
                run = timing.Runner(kernel, signature, blanks)
                run.seconds(calls=1)  # a kernel is compiled only now
                runs[kernel.variant] = run

    calls = _SHORT_CALLS if signature.mean_length <= _SHORT_TOKENS else 1
    best, deadline = dict.fromkeys(runs, math.inf), perf_counter() + _RACE_SECONDS
    for _ in range(tuning_rounds.get() or _ROUNDS):
        limit = _HOPELESS * min(best.values(), default=0.0)
        running = [name for name, time in best.items() if time <= limit]
        if len(running) < 2:
            break
        for name in running:
            best[name] = min(best[name], runs[name].seconds(calls))
        if perf_counter() > deadline and not tuning_rounds.get():
            break
    return best


def _title(signature: AnySignature) -> str:
    first = signature.op.first(signature.specs, Role.TOKENS)
    words = [signature.op.name, signature.direction, first.dtype, str(list(first.shape))]
    if memory := signature.op.first(signature.specs, Role.MEMORY):
        words.append(f"on {list(memory.shape)}")
    return " ".join([*words, "with stops"] if signature.stops else words)


def _key(kernels: Sequence[AnyKernel], signature: AnySignature) -> str:
    """Names the chip, the libraries' versions, the candidates and the kind of call."""
    op, specs = signature.op, signature.specs
    tokens = op.given(specs, Role.TOKENS)
    B, T = op.first(specs, Role.TOKENS).shape[:2]
    memory = sum(x.size for x in op.given(specs, Role.MEMORY).values())
    facts = [
        (hardware.mlx_chip(), versions.installed(*_PACKAGES), op.name, signature.options),
        (signature.direction, len(signature.stops).bit_length()),
        sorted(kernel.variant for kernel in kernels),
        [(name, x.shape[2:], x.dtype) for name, x in tokens.items()],
        [x.shape[1:] for x in signature.results[len(signature.results) - len(op.states) :]],
        bool(op.given(specs, Role.MASK)),
        sum(most < T for most in _LENGTHS),
        [(count.bit_length() + 1) // 2 for count in (B, memory)],  # within a factor of four
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _file(key: str) -> Path:
    return build_cache.cache_folder() / f"winner-{key}.txt"


def _saved(key: str) -> str | None:
    """A damaged file names no kernel, so its race is run again."""
    try:
        return _file(key).read_text(errors="replace")
    except OSError:
        return None


def _save(key: str, name: str) -> None:
    with contextlib.suppress(OSError):  # the next process then times them again
        _file(key).write_text(name)
