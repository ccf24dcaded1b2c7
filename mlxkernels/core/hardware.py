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

SHARED_GPU = "XLA_PYTHON_CLIENT_PREALLOCATE", "false"  # an environment variable, and its value
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_INFO = Path("/proc/cpuinfo")
_DEVICES = Path("/sys/devices")
# Arm's little cores have up to half the capacity of its biggest, and its middle ones over 0.7.
_LEAST_CAPACITY = 0.6


def mlx_platform() -> str:
    """Where MLX computes at this moment: "metal", "cuda" or "cpu"."""
    mx = namespace("mlx")
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def share_gpu() -> None:
    """JAX reads this when it first opens a card, and by default takes most of its memory."""
    os.environ.setdefault(*SHARED_GPU)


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
    if platform.system() == "Darwin":
        return _sysctl("kern.hv_vmm_present") == "1"
    return "hypervisor" in _text_of(_CPU_INFO).split()


def logical_cpus() -> int:
    """The CPUs that this process may run on, cut down to its container's quota, rounded up."""
    return min([len(_allowed_cpus()), *map(math.ceil, cpu_quotas())])


def performance_cores() -> int:
    """The physical performance cores that this process may run on, within its container's quota.

    A kernel waits for its slowest thread. So it loses by one that shares a core, runs on an
    efficiency core, or is throttled for passing the quota.
    """
    cores = _mac_cores() if platform.system() == "Darwin" else _linux_cores(_allowed_cpus())
    return max(min([cores, *map(math.floor, cpu_quotas())]), 1)


def _allowed_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


@functools.cache
def _mac_cores() -> int:
    """Only Apple silicon is sure to have the first name."""
    for name in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
        if (count := _sysctl(name)).isdecimal():
            return int(count)
    return len(_allowed_cpus())


@functools.cache
def _linux_cores(cpus: frozenset[int]) -> int:
    """Efficiency cores count if there are no others. A CPU that sysfs lacks counts as a core."""
    cpus = cpus - _cpu_list(_text_of(_DEVICES / "cpu_atom/cpus")) or cpus  # Intel's hybrids
    folders = [_DEVICES / f"system/cpu/cpu{cpu}" for cpu in cpus]
    capacities = {folder: int(_text_of(folder / "cpu_capacity") or 1024) for folder in folders}
    least = _LEAST_CAPACITY * max(capacities.values())
    fast = [folder for folder in folders if capacities[folder] >= least]
    return len({_text_of(folder / "topology/thread_siblings_list") or folder for folder in fast})


def _cpu_list(text: str) -> set[int]:
    """The CPUs in a list such as "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _text_of(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text().strip()
    return ""


def _sysctl(name: str) -> str:
    with contextlib.suppress(OSError):
        command = ["/usr/sbin/sysctl", "-n", name]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""


@functools.cache
def cpu_quotas() -> list[float]:
    """Every quota that binds this process, in cores."""
    quotas = []
    for folder in _cpu_cgroups():
        # The first list is for version 2 of cgroups, and the second for version 1.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdecimal():  # "max" and "-1" mean that there is none
                    quotas.append(int(quota) / int(period))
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


def is_on_a_slow_cpu() -> bool:
    """Whether MLX now runs without fast kernels. On a Mac, its CPU ops have Accelerate."""
    return mlx_platform() == "cpu" and not namespace("mlx").metal.is_available()


def is_distributed() -> bool:
    """Whether this process is one of several ranks of MLX."""
    return bool(namespace("mlx").distributed.init().size() > 1)
