"""What hardware MLX and JAX are running on."""

import contextlib
import importlib
import platform
import re
from pathlib import Path
from typing import Any

from mlxkernels._arrays import namespace


def of_mlx() -> str:
    """Where MLX computes at this moment: "metal", "cuda" or "cpu"."""
    mx = namespace("mlx")
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def default_jax_device() -> Any:
    jax = importlib.import_module("jax")
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
