"""What hardware MLX and JAX are running on."""

import contextlib
import importlib
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

from mlxkernels._arrays import missing, namespace


def of_mlx() -> str:
    """Where MLX computes at this moment: "metal", "cuda" or "cpu"."""
    mx = namespace("mlx")
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def share_gpu() -> None:
    """JAX reads this when it first opens a card, and by default takes most of its memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def default_jax_device() -> Any:
    if "mlx.core" in sys.modules and not missing("mlx") and of_mlx() == "cuda":
        share_gpu()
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
