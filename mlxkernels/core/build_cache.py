"""Finds a built C++ library, or compiles it into a cache that threads and processes share."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import platformdirs

from mlxkernels.core import hardware, progress

PREBUILT = Path(__file__).parents[1] / "prebuilt"  # in a binary wheel, laid out as the cache is
_LINK_FLAGS = ("-shared", "-pthread")


class BuildError(RuntimeError):
    """There is no C++ compiler, or it rejected the source."""


class Unit(NamedTuple):
    """One C++ source, which becomes one object file."""

    name: str
    source: str
    flags: Sequence[str]
    headers: Sequence[Path] = ()  # a change in any of them causes a new compile
    paths: Sequence[str] = ()  # the flags that only say where files are
    tool_headers: Sequence[Path] = ()  # those that a finished library does not depend on


class Library(NamedTuple):
    """A shared library that is linked from some units."""

    title: str  # what the line of progress calls it
    units: Sequence[Unit]
    link_flags: Sequence[str] = ()
    link_paths: Sequence[str] = ()  # the flags that only say where files are
    serves: str = ""  # the versions of whatever loads it, if it fits no others
    require_tools: Callable[[], None] = lambda: None  # raises `BuildError` if a compile lacks one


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


def macros(flags: Sequence[str] = ()) -> str:
    return _target((*compiler(), *flags))


def is_clang() -> bool:
    return "__clang__" in macros()


def accepts(flags: Sequence[str]) -> bool:
    """Whether there is a compiler, and it knows these flags."""
    try:
        macros(flags)
    except BuildError:
        return False
    return True


def named_folder() -> Path:
    named = os.environ.get("MLXKERNELS_CACHE_DIR")
    return Path(named).expanduser() if named else platformdirs.user_cache_path("mlxkernels")


def cache_folder() -> Path:
    """The per-user cache, or a temporary folder if no library can be built and run there."""
    folder = named_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _temporary_folder()
    return _temporary_folder() if _forbids_running(folder) else folder.resolve()


def _forbids_running(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="mlxkernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def _subfolder(name: str, key: Iterable[str]) -> str:
    return f"{name}-{digest(x.encode(errors='surrogateescape') for x in key)}"


def _whole_file(folder: Path, suffix: str) -> Path | None:
    """A file's name is a digest of its own bytes, so a damaged file is never taken."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"*{suffix}"):
            if path.stem == digest([path.read_bytes()]):
                return path
    return None


def cached_file(name: str, suffix: str, key: Iterable[str], write: Callable[[Path], Any]) -> Path:
    """The file that `write` makes, which is called only if the cache has none for this key."""
    folder = cache_folder() / _subfolder(name, key)
    try:
        folder.mkdir(exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            if found := _whole_file(folder, suffix):
                return found
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                partial = Path(scratch, name + suffix)
                write(partial)
                return partial.replace(folder / (digest([partial.read_bytes()]) + suffix))
    except OSError as error:
        raise BuildError(f"the build cache cannot be written: {error}") from error


def _contents(files: Iterable[Path]) -> list[str]:
    return sorted(digest([path.read_bytes()]) for path in files)


def _compiled(unit: Unit) -> Path:
    """An object file, keyed by the source, all its headers, the command and the compiler."""
    command = [*compiler(), "-fPIC", "-fvisibility=hidden", *unit.flags, *unit.paths]
    command += ["-xc++", "-c", "-"]
    target = macros([flag for flag in unit.flags if flag.startswith("-m")])
    key = [target, unit.source, *command, *_contents([*unit.headers, *unit.tool_headers])]
    return cached_file(
        unit.name, ".o", key, lambda to: execute([*command, "-o", str(to)], unit.source)
    )


def _key(library: Library) -> list[str]:
    """What a library is built from and for. It names no compiler, and no folder."""
    _, _, users_flags = os.environ.get("CXX", "").partition(" -")  # such as a sanitizer's
    key = [sys.platform, platform.machine(), library.serves, users_flags, *library.link_flags]
    if "native" in users_flags and accepts([]):  # that word means something else on each CPU
        key.append(macros())
    for unit in library.units:
        key += [unit.source, *unit.flags, *_contents(unit.headers)]
    return key


def find(library: Library) -> Path | None:
    """The file that a wheel has brought, or else one from the cache. No compiler is asked."""
    name, cache = _subfolder(library.units[0].name, _key(library)), named_folder()
    found = _whole_file(PREBUILT / name, ".so")
    # A cache that is read-only still serves, as in an image.
    if found is None and (found := _whole_file(cache / name, ".so")) and _forbids_running(cache):
        return None
    return found


def build(libraries: Sequence[Library]) -> list[Path | BuildError]:
    """The file of each library, or the reason why there is none."""
    found = [find(library) for library in libraries]
    missing = [library for library, file in zip(libraries, found, strict=True) if file is None]
    built = iter(_compile_all(missing))
    return [file or next(built) for file in found]


def _compile_all(libraries: Sequence[Library]) -> list[Path | BuildError]:
    """Builds these in the cache, whatever is prebuilt. Units compile in parallel."""

    def checked(library: Library, unit: Unit) -> Path:
        library.require_tools()
        return _compiled(unit)

    workers = ThreadPoolExecutor(hardware.logical_cpus(), "mlxkernels-build")
    try:
        jobs = [[workers.submit(checked, x, unit) for unit in x.units] for x in libraries]
        for library, units in zip(libraries, jobs, strict=True):
            with progress.shown(f"compiling {library.title} for its first use"):
                wait(units)
    finally:
        workers.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C does not wait
    files: list[Path | BuildError] = []
    for library, units in zip(libraries, jobs, strict=True):
        try:
            files.append(_linked(library, [str(unit.result()) for unit in units]))
        except BuildError as error:
            files.append(error)
    return files


def _linked(library: Library, objects: Sequence[str]) -> Path:
    command = [*compiler(), *_LINK_FLAGS, *objects, *library.link_paths, *library.link_flags]
    return cached_file(
        library.units[0].name, ".so", _key(library), lambda to: execute([*command, "-o", str(to)])
    )


def replacement(library: Library, refused: Path) -> Path | None:
    """Another build of a file that does not load, as when it was made on a newer system."""
    was_there = refused.exists()
    try:
        library.require_tools()
        compiler()
    except BuildError:  # the file stays, since it may serve another machine
        return None
    if PREBUILT not in refused.parents:
        with contextlib.suppress(OSError), filelock.FileLock(refused.with_name("lock")):
            refused.unlink()
    (built,) = _compile_all([library])
    if isinstance(built, BuildError) or (was_there and built.name == refused.name):
        return None
    return built


def load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"the compiled library does not load: {error}") from error
