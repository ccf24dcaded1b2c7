"""Compiles C++ on first use into a per-user cache, safely among threads and processes."""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import platformdirs

from mlxkernels.core import hardware, progress

_LINK_FLAGS = ("-shared", "-pthread")


class BuildError(RuntimeError):
    """There is no C++ compiler, or it rejected the source."""


class Unit(NamedTuple):
    """One C++ source, which becomes one object file."""

    name: str
    source: str
    flags: Sequence[str]
    headers: Sequence[Path] = ()  # a change in any of them causes a new compile


class Library(NamedTuple):
    """A shared library that is linked from some units."""

    title: str  # what the line of progress calls it
    units: Sequence[Unit]
    link_flags: Sequence[str] = ()


def compiler() -> tuple[str, ...]:
    """The command in `CXX`, or else the first usual compiler on the PATH."""
    return _find_compiler(os.environ.get("CXX", "").strip())


@functools.cache
def _find_compiler(named: str) -> tuple[str, ...]:
    try:
        commands = [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]
    except ValueError as error:
        raise BuildError(f"CXX={named} is not a command ({error}). Correct or unset it.") from None
    for command in commands:
        if shutil.which(command[0]):
            return tuple(command)
    if named:
        raise BuildError(f"CXX={named} was not found. Correct that variable, or unset it.")
    raise BuildError("no C++ compiler is on the PATH. Install GCC or Clang.")


def execute(command: Sequence[str], stdin: str = "") -> str:
    """The output of a compiler command."""
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise BuildError(f"{command[0]} did not start: {error}") from error
    if done.returncode:
        raise BuildError(f"{command[0]} failed: {done.stderr.strip()[:4000]}")
    return done.stdout


def first_that_compiles(compilers: Iterable[str], flags: Sequence[str], source: str) -> str | None:
    """The first of these compilers that is on the PATH and accepts the source."""
    for name in filter(shutil.which, compilers):
        try:
            execute([name, *flags, "-"], source)
        except BuildError:
            continue
        return name
    return None


@functools.cache
def _target(command: tuple[str, ...]) -> str:
    """The predefined macros, which name the compiler's version and every CPU feature in use."""
    return "".join(sorted(execute([*command, "-xc++", "-dM", "-E", "-"]).splitlines(True)))


def is_clang() -> bool:
    return "__clang__" in _target(compiler())


def host_flags() -> list[str]:
    """The flag that targets this CPU, if the compiler has one."""
    flag = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    command = compiler()
    try:
        _target((*command, flag))
    except BuildError:
        return []
    return [flag]


def cache_folder() -> Path:
    """The per-user cache, or a temporary folder if no library can be built and run there."""
    named = os.environ.get("MLXKERNELS_CACHE_DIR")
    folder = Path(named).expanduser() if named else platformdirs.user_cache_path("mlxkernels")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        forbids_running = os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    except OSError:
        return _temporary_folder()
    return _temporary_folder() if forbids_running else folder.resolve()


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="mlxkernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def cached_file(name: str, suffix: str, key: Iterable[str], write: Callable[[Path], Any]) -> Path:
    """The file that `write` makes, which is called only if the cache has none for this key.

    The file's name is a digest of its own bytes, so a damaged file is rebuilt, never loaded.
    """
    folder = cache_folder() / f"{name}-{_digest(x.encode(errors='surrogateescape') for x in key)}"
    try:
        folder.mkdir(exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            for path in folder.glob(f"*{suffix}"):
                if path.stem == _digest([path.read_bytes()]):
                    return path
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                partial = Path(scratch, name + suffix)
                write(partial)
                return partial.replace(folder / (_digest([partial.read_bytes()]) + suffix))
    except OSError as error:
        raise BuildError(f"the build cache cannot be written: {error}") from error


def _cached(name: str, suffix: str, command: Sequence[str], stdin: str = "", key: str = "") -> Path:
    """The file that `command` writes."""
    parts = [key, stdin, *command]
    return cached_file(name, suffix, parts, lambda to: execute([*command, "-o", str(to)], stdin))


def _compiled(unit: Unit) -> Path:
    """An object file, keyed by the source, its headers, the flags, the compiler and the CPU."""
    cxx = compiler()
    target = _target((*cxx, *(flag for flag in unit.flags if flag.startswith("-m"))))
    key = _digest([target.encode(), *(path.read_bytes() for path in sorted(unit.headers))])
    command = [*cxx, "-fPIC", "-fvisibility=hidden", *unit.flags, "-xc++", "-c", "-"]
    return _cached(unit.name, ".o", command, unit.source, key)


def build(libraries: Sequence[Library]) -> list[Path | BuildError]:
    """The file of each library, or the reason why there is none. Units compile in parallel."""
    workers = ThreadPoolExecutor(hardware.logical_cpus(), "mlxkernels-build")
    try:
        jobs = [[workers.submit(_compiled, unit) for unit in x.units] for x in libraries]
        for library, units in zip(libraries, jobs, strict=True):
            with progress.shown(f"compiling {library.title} for its first use"):
                wait(units)
    finally:
        workers.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C does not wait
    files: list[Path | BuildError] = []
    for library, units in zip(libraries, jobs, strict=True):
        try:
            objects = [str(unit.result()) for unit in units]
            command = [*compiler(), *_LINK_FLAGS, *objects, *library.link_flags]
            files.append(_cached(library.units[0].name, ".so", command))
        except BuildError as error:
            files.append(error)
    return files


def load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"the compiled library does not load: {error}") from error
