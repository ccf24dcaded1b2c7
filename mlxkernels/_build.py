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
from collections.abc import Iterable, Sequence
from pathlib import Path

import filelock
import platformdirs

_LINK_FLAGS = ("-shared", "-pthread")


class BuildError(RuntimeError):
    """There is no C++ compiler, or it rejected the source."""


def compiler() -> tuple[str, ...]:
    """The command in `CXX`, or else the first usual compiler on the PATH."""
    return _find_compiler(os.environ.get("CXX", "").strip())


@functools.cache
def _find_compiler(named: str) -> tuple[str, ...]:
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return tuple(command)
    raise BuildError(f"CXX={named} was not found" if named else "no C++ compiler is on the PATH")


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
    """The per-user cache, or a temporary folder if that one cannot be written."""
    named = os.environ.get("MLXKERNELS_CACHE_DIR")
    folder = Path(named).expanduser() if named else platformdirs.user_cache_path("mlxkernels")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _temporary_folder()
    return folder.resolve()


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="mlxkernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def _cached(name: str, suffix: str, command: Sequence[str], stdin: str, key: bytes) -> Path:
    """The file that `command` writes.

    Its name ends in a digest of its own bytes, so a damaged file is rebuilt, never loaded.
    """
    stem = f"{name}-{_digest([key, stdin.encode(), *map(os.fsencode, command)])}"
    try:
        folder = cache_folder() / stem
        folder.mkdir(exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            for path in folder.glob(f"*{suffix}"):
                if path.stem == _digest([path.read_bytes()]):
                    return path
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                partial = Path(scratch, name + suffix)
                execute([*command, "-o", str(partial)], stdin)
                return partial.replace(folder / (_digest([partial.read_bytes()]) + suffix))
    except OSError as error:
        raise BuildError(f"the build cache cannot be written: {error}") from error


def compile_object(name: str, source: str, flags: Sequence[str], headers: Iterable[Path]) -> Path:
    """An object file, keyed by the source, `headers`, the flags, the compiler and the CPU."""
    cxx = compiler()
    target = _target((*cxx, *(flag for flag in flags if flag.startswith("-m"))))
    key = _digest([target.encode(), *(path.read_bytes() for path in sorted(headers))])
    command = [*cxx, "-fPIC", "-fvisibility=hidden", *flags, "-xc++", "-c", "-"]
    return _cached(name, ".o", command, source, key.encode())


def load_library(name: str, objects: Sequence[Path]) -> ctypes.CDLL:
    path = _cached(name, ".so", [*compiler(), *_LINK_FLAGS, *map(str, objects)], "", b"")
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"the compiled library does not load: {error}") from error
