"""What MLX and JAX are running on, and how many cores and how much memory this process may use."""

import contextlib
import functools
import importlib
import math
import mmap
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxkernels.core.arrays import missing, namespace

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_INFO = Path("/proc/cpuinfo")


def mlx_platform() -> str:
    """Where MLX computes at this moment: "metal", "cuda" or "cpu"."""
    mx = namespace("mlx")
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def share_gpu() -> None:
    """JAX reads this when it first opens a card, and by default takes most of its memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def default_jax_device() -> Any:
    if "mlx.core" in sys.modules and not missing("mlx") and mlx_platform() == "cuda":
        share_gpu()
    jax = importlib.import_module("jax")
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def jax_platform(device: Any) -> str:
    """Where a JAX device computes. JAX itself calls the cards of all makers "gpu"."""
    return "cuda" if "cuda" in repr(device).lower() else device.platform


def jax_gpus() -> list[Any]:
    """The NVIDIA GPUs that JAX has in this process. There must be one."""
    return importlib.import_module("jax").local_devices(backend="cuda")


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", _CPU_INFO.read_text()):
            return found[1]
    return platform.machine()


def mlx_chip() -> str:
    """The name of MLX's GPU, or else of the CPU. JAX is not asked, since it would open any GPU."""
    if not missing("mlx"):
        with contextlib.suppress(AttributeError, KeyError, OSError, RuntimeError):
            return str(namespace("mlx").device_info()["device_name"] or cpu_name())
    return cpu_name()


def is_virtual_machine() -> bool:
    """Whether the system says that it runs under a hypervisor. Linux on Arm does not tell."""
    with contextlib.suppress(OSError):
        if platform.system() == "Darwin":
            command = ["/usr/sbin/sysctl", "-n", "kern.hv_vmm_present"]
            return subprocess.run(command, capture_output=True, text=True).stdout.strip() == "1"
        return "hypervisor" in _CPU_INFO.read_text().split()
    return False


def usable_cores() -> int:
    """The cores that this process may run on, cut down to its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_cpu_quotas()])


@functools.cache
def _cpu_quotas() -> list[int]:
    """Every quota that binds this process, rounded up to whole cores."""
    quotas = []
    for folder in _cpu_cgroups():
        # The first list is for version 2 of cgroups, and the second for version 1.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdecimal():  # "max" and "-1" mean that there is none
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _cpu_cgroups() -> Iterator[Path]:
    """The folders of this process's control group for CPU time, and of all groups above it."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / x for x in (group, *group.parents))


def can_allocate(size: int) -> bool:
    """Whether the system would give this process so many more bytes. No page is touched."""
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    except (OSError, OverflowError):
        return False
    return True
