"""Compiles a kernel with NVRTC into the build cache. That needs no GPU and no CUDA toolkit."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlxkernels.core import build_cache
from mlxkernels.core.build_cache import BuildError

_FLAGS = ("--std=c++17",)


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # with the registers and the memory that the kernel takes


@functools.cache
def _library() -> Any:
    return importlib.import_module("cuda.bindings.nvrtc")


@functools.cache
def missing() -> str | None:
    """Why NVRTC cannot be used, or None if it can."""
    try:
        version()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f'NVRTC cannot be loaded ({cause}). In a clone: pip install ".[nvrtc]"'
    return None


def version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


def cubin(text: str, architecture: int) -> bytes:
    """The machine code for a GPU such as sm_90, from the cache if it is there."""

    def write(path: Path) -> None:
        path.write_bytes(compile_text(text, architecture).cubin)

    key = [text, version(), str(architecture), *_FLAGS]
    return build_cache.cached_file("cuda", ".cubin", key, write).read_bytes()


def compile_text(text: str, architecture: int, flags: Sequence[str] = ()) -> Compiled:
    nvrtc = _library()
    options = [*_FLAGS, f"--gpu-architecture=sm_{architecture}", "--ptxas-options=-v", *flags]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])

    def fetch(size_of: Any, get: Any) -> bytes:
        buffer = bytearray(size_of(program)[1])
        get(program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(f"NVRTC failed with {status.name}: {log.strip(chr(0))[:4000]}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
        return Compiled(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
