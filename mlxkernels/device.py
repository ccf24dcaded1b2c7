"""Device housekeeping that is the same for MLX on Metal, CUDA or CPU, and for JAX.

Each function takes an optional array, or "mlx" or "jax", to say whose device is meant. The default
is MLX's if MLX is installed, and else JAX's. A device that lacks a facility makes the function do
nothing, never fail.
"""

import contextlib
import ctypes
import gc
import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxkernels.core import hardware
from mlxkernels.core.arrays import Kind, dtype_in, kind_of, missing, namespace, wait_for
from mlxkernels.core.tracing import is_traced

__all__ = [
    "Device",
    "current",
    "empty_cache",
    "peak_memory",
    "reset_peak_memory",
    "supports_bfloat16",
    "synchronize",
]

_LACKING = (AttributeError, KeyError, OSError, RuntimeError)


@dataclass(frozen=True)
class Device:
    library: str  # "mlx", "jax" or "numpy"
    platform: str  # "metal", "cuda", "cpu", or JAX's name for another
    name: str

    def __str__(self) -> str:
        return f"{self.name} ({self.library} on {self.platform})"


def current(of: object = None) -> Device:
    """The device that holds the array `of`, or else the library's default device."""
    library = _library(of)
    platform, name = "cpu", None
    if library == "mlx":
        platform = hardware.mlx_platform()
        name = hardware.mlx_chip()
    elif library == "jax":
        device = _jax_device(of)
        platform = hardware.jax_platform(device)
        name = None if platform == "cpu" else device.device_kind
    return Device(library, platform, str(name or hardware.cpu_name()))


def synchronize(of: Any = None) -> None:
    """Wait for the array `of`, evaluating it if it is lazy, or else for all queued work."""
    kind = kind_of(of)
    if kind in ("mlx", "jax"):
        wait_for(kind, [of])
    elif kind is None:
        if mx := _loaded("mlx", of):
            with contextlib.suppress(AttributeError):
                mx.synchronize()
        if jax := _loaded("jax", of):
            jax.block_until_ready(jax.live_arrays())


def empty_cache(of: object = None) -> None:
    """Give back memory that is cached but unused. Arrays and compiled kernels are kept."""
    gc.collect()
    if mx := _loaded("mlx", of):
        with contextlib.suppress(*_LACKING):
            mx.clear_cache()
    # JAX has no such call. On a CPU, what it frees waits in the C allocator.
    with contextlib.suppress(*_LACKING, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def supports_bfloat16(of: object = None) -> bool:
    """Whether the device computes in bfloat16, found by trying."""
    library = _library(of)
    xp = namespace(library)
    try:
        where = {"device": _jax_device(of)} if library == "jax" else {}
        ones = xp.ones((2, 2), dtype_in(xp, "bfloat16"), **where)
        return float((ones @ ones)[0, 0].item()) == 2.0
    except (*_LACKING, TypeError, ValueError):
        return False


def peak_memory(of: object = None) -> int:
    """The most bytes in use so far, or 0 if the device does not tell.

    On a GPU this is the library's allocator. On a CPU it is the process's resident memory, which
    takes in MLX, JAX and the C++ kernels alike.
    """
    device = current(of)
    with contextlib.suppress(*_LACKING, TypeError):
        if device.platform == "cpu":
            return _peak_resident_bytes()
        if device.library == "mlx":
            return namespace("mlx").get_peak_memory()
        return _jax_device(of).memory_stats()["peak_bytes_in_use"]
    return 0


def reset_peak_memory(of: object = None) -> bool:
    """Start `peak_memory` again from what is in use now. False if the device cannot."""
    device = current(of)
    with contextlib.suppress(*_LACKING):
        if device.platform == "cpu":
            Path("/proc/self/clear_refs").write_text("5")
            return True
        if device.library == "mlx":
            mx = namespace("mlx")
            mx.reset_peak_memory()
            mx.eval(mx.zeros(1))  # the mark stays at zero until something is allocated
            return True
    return False


def _library(of: object) -> Kind:
    libraries: tuple[Kind, ...] = ("mlx", "jax")
    if of is None:
        return next((name for name in libraries if not missing(name)), "numpy")
    if kind := kind_of(of):
        return kind
    for name in libraries:
        if isinstance(of, str) and of == name:
            if reason := missing(name):
                raise ValueError(f"[device] {reason}.")
            return name
    raise ValueError(f"[device] Got {of!r}; expected an array, 'mlx', 'jax' or None.")


def _loaded(library: str, of: object) -> Any:
    """The library's module, if `of` means it. One that was never imported has nothing to tidy."""
    if of is not None and _library(of) != library:
        return None
    return sys.modules.get("mlx.core" if library == "mlx" else library)


def _jax_device(of: Any) -> Any:
    if kind_of(of) == "jax" and not is_traced("jax", [of]):
        return min(of.devices(), key=lambda device: device.id)
    return hardware.default_jax_device()


def _peak_resident_bytes() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
