"""Compiles a program with the simulator's runtime, and runs it."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from mlxkernels.core import build_cache
from mlxkernels.core.arrays import HostArray, Spec, dtype_in
from mlxkernels.core.build_cache import Library, Unit
from mlxkernels.metal.sim.program import INCLUDE

_RUNTIME = Path(__file__).parent / "runtime"
_lock = threading.Lock()


class SimulatorError(RuntimeError):
    """A kernel does not compile, breaks a limit of Metal's, or misbehaves as it runs."""


class Counts(NamedTuple):
    """The work in a launch. It guides tuning, and is not a time."""

    device_bytes: int = 0  # loaded or stored, summed over lanes
    matrix_ops: int = 0  # in units of one 8x8x8 product
    shuffles: int = 0  # for each simdgroup; a reduction counts as one
    barriers: int = 0  # for each simdgroup


class Runnable(Protocol):
    """A kernel in any language. It is compiled once in a process."""

    @property
    def title(self) -> str:
        """What its errors begin with."""

    @property
    def flags(self) -> list[str]: ...

    def as_cpp(self) -> str: ...

    def __hash__(self) -> int: ...


class Run(NamedTuple):
    program: Any  # a `Runnable`, with whatever else its language has
    counts: Counts


_Entry = TypeVar("_Entry")
_runs: ContextVar[list[Run] | None] = ContextVar("runs", default=None)


def recording() -> contextlib.AbstractContextManager[list[Run]]:
    """Collects every launch that is simulated inside the block."""
    return collecting(_runs)


@contextlib.contextmanager
def collecting(variable: ContextVar[list[_Entry] | None]) -> Iterator[list[_Entry]]:
    entries: list[_Entry] = []
    token = variable.set(entries)
    try:
        yield entries
    finally:
        variable.reset(token)


class Buffer(NamedTuple):
    name: str
    data: HostArray  # contiguous
    output: bool
    counted: bool


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_int64),
        ("output", ctypes.c_bool),
        ("counted", ctypes.c_bool),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_int64),
        ("grid", ctypes.c_int64 * 3),
        ("group", ctypes.c_int64 * 3),
        ("reverse", ctypes.c_bool),
        ("lockstep", ctypes.c_bool),
        ("counts", ctypes.c_int64 * 4),
        ("error", ctypes.c_char * 512),
    )


def _kernel_flags() -> list[str]:
    if build_cache.is_clang():
        own = ["-fsanitize=array-bounds", "-Xclang", "-cl-single-precision-constant"]
    else:
        own = ["-fsanitize=bounds-strict", "-fsingle-precision-constant"]
    checks = ["-fsanitize=thread,integer-divide-by-zero", "-Werror=vla", "-Wno-attributes"]
    return ["-O1", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-exceptions", *checks, *own]


def _headers() -> list[Path]:
    return [path for path in INCLUDE.rglob("*") if path.is_file()]


def runtime_unit() -> Unit:
    """The scheduler, which is linked with every simulated kernel."""
    # A fortified longjmp refuses to change stacks, and macOS hides ucontext without _XOPEN_SOURCE.
    defines = ["-U_FORTIFY_SOURCE", "-D_XOPEN_SOURCE=700", "-D_DARWIN_C_SOURCE"]
    return Unit(
        "sim-runtime",
        (_RUNTIME / "scheduler.cpp").read_text(),
        ["-std=c++17", "-O2", "-iquote", str(INCLUDE), "-iquote", str(_RUNTIME), *defines],
        [*_headers(), *_RUNTIME.glob("*.h")],
    )


@functools.cache
def _entry_point(program: Runnable) -> Any:
    runtime = runtime_unit()
    kernel = Unit("sim-kernel", program.as_cpp(), [*program.flags, *_kernel_flags()], _headers())
    (built,) = build_cache.build([Library("a kernel for the simulator", [kernel, runtime])])
    if isinstance(built, build_cache.BuildError):
        raise SimulatorError(f"{program.title} does not compile: {built}")
    entry = build_cache.load(built).sim_launch
    entry.argtypes, entry.restype = [ctypes.POINTER(_Launch)], None
    return entry


def unwritten(spec: Spec) -> HostArray:
    """An output in which every bit is set, which is NaN in every float type."""
    return np.full(spec.nbytes, 0xFF, np.uint8).view(dtype_in(np, spec.dtype)).reshape(spec.shape)


def execute_both_ways(
    program: Runnable,
    buffers: Sequence[Buffer],
    grid: Sequence[int],
    group: Sequence[int],
    lockstep: bool = False,
) -> list[HostArray]:
    """The outputs, which must be the same when the threads run in the opposite order."""
    entry = _entry_point(program)

    def execute(given: Sequence[Buffer], reverse: bool) -> Counts:
        """Runs the grid once, and fills the output buffers."""
        described = [
            _Buffer(b.name.encode(), b.data.ctypes.data, b.data.nbytes, b.output, b.counted)
            for b in given
        ]
        table = (_Buffer * len(given))(*described)
        launch = _Launch(table, len(given), tuple(grid), tuple(group), reverse, lockstep)
        with _lock:
            entry(launch)
        if launch.error:
            raise SimulatorError(f"{program.title}: {launch.error.decode()}.")
        return Counts(*launch.counts)

    copies = [x._replace(data=x.data.copy()) if x.output else x for x in buffers]
    execute(copies, reverse=False)
    counts = execute(buffers, reverse=True)
    for one, other in zip(buffers, copies, strict=True):
        if one.output and one.data.tobytes() != other.data.tobytes():
            raise SimulatorError(
                f"{program.title}: a race: `{one.name}` depends on the order of threads."
            )
    if (runs := _runs.get()) is not None:
        runs.append(Run(program, counts))
    return [x.data for x in buffers if x.output]
