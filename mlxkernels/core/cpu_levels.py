"""The levels of x86-64 and Arm that the C++ kernels are built for, and which this CPU runs."""

import ctypes
import functools
import platform
import sys
from collections.abc import Sequence
from typing import NamedTuple

from mlxkernels.core import build_cache


class Level(NamedTuple):
    name: str
    flags: Sequence[str]  # for the compiler
    features: Sequence[str] = ()  # that a CPU must have


def _x86(name: str, features: str) -> Level:
    return Level(name, [f"-m{feature}" for feature in features.split()], features.split())


_SSE = "sse4.2 popcnt"
_AVX2 = f"{_SSE} avx2 fma f16c bmi bmi2"
_AVX512 = f"{_AVX2} avx512f avx512dq avx512bw avx512vl"
_DOTPROD = "crc32", "atomics", "asimdrdm", "asimddp"

# For each machine, with the fastest first.
LEVELS = {
    "x86_64": [
        _x86("avx512-bf16", f"{_AVX512} avx512vnni avx512bf16"),
        _x86("avx512-vnni", f"{_AVX512} avx512vnni"),
        _x86("avx512", _AVX512),
        _x86("avx-vnni", f"{_AVX2} avxvnni"),
        _x86("avx2", _AVX2),
        _x86("sse4.2", _SSE),
    ],
    "aarch64": [
        Level("i8mm", ["-march=armv8.2-a+dotprod+i8mm"], [*_DOTPROD, "i8mm"]),
        Level("dotprod", ["-march=armv8.2-a+dotprod"], _DOTPROD),
        Level("neon", ["-march=armv8-a"]),
    ],
}

# The bit of each feature, by glibc's number for a leaf of CPUID and by the register, EAX to EDX.
_CPUID_BITS = {
    (0, 2): {"fma": 12, "sse4.2": 20, "popcnt": 23, "f16c": 29},
    (1, 1): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512bw": 30, "avx512vl": 31},
    (1, 2): {"avx512vnni": 11},
    (6, 0): {"avxvnni": 4, "avx512bf16": 5},
}
# The bit of each feature, in AT_HWCAP and in AT_HWCAP2.
_HWCAP_BITS = {16: {"crc32": 7, "atomics": 8, "asimdrdm": 12, "asimddp": 20}, 26: {"i8mm": 13}}


class _CpuidLeaf(ctypes.Structure):
    """As in <sys/platform/x86.h>. A feature is active if the system supports it too."""

    _fields_ = (("present", ctypes.c_uint * 4), ("active", ctypes.c_uint * 4))


@functools.cache
def _features() -> frozenset[str]:
    """The C library is asked, because under an emulator /proc/cpuinfo describes the host."""
    libc, words = ctypes.CDLL(None), []
    if platform.machine() == "aarch64":
        libc.getauxval.restype = ctypes.c_ulong
        words = [(libc.getauxval(entry), bits) for entry, bits in _HWCAP_BITS.items()]
    elif leaf_at := getattr(libc, "__x86_get_cpuid_feature_leaf", None):  # since glibc 2.33
        leaf_at.restype = ctypes.POINTER(_CpuidLeaf)
        for (leaf, register), bits in _CPUID_BITS.items():
            words.append((leaf_at(leaf).contents.active[register], bits))
    return frozenset(name for word, bits in words for name, bit in bits.items() if word >> bit & 1)


def of_this_machine() -> list[Level]:
    """All levels of this architecture. There are none outside Linux."""
    return LEVELS.get(platform.machine(), []) if sys.platform == "linux" else []


def of_this_cpu() -> list[Level]:
    """Those that it runs, the fastest first. If it has none, the compiler is asked about it."""
    levels = [level for level in of_this_machine() if _features().issuperset(level.features)]
    return levels or [_native()]


def _native() -> Level:
    flag = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    flags = [flag] if build_cache.accepts([flag]) else []
    # Another CPU that shares the cache then has other flags, and so a build of its own.
    digest = build_cache.digest([build_cache.macros(flags).encode()])
    return Level("native", [*flags, f"-DMK_CPU={digest}"])
