"""Environment variables. Each is a preference, read when it is needed."""

import ctypes
import os
from collections.abc import Mapping
from typing import TypeVar

from mlxkernels.core import hardware
from mlxkernels.core.errors import warn_once

T = TypeVar("T")

# The variables that can change the plan of any op.
PLANNING = ("MLXKERNELS_BACKEND", "MLXKERNELS_NATIVE", "MLXKERNELS_THREADS", "MLXKERNELS_AUTOTUNE")

# Every call looks at them. `os.environ.get` takes a microsecond for each, so a call asks the C
# library, which `os.environ` keeps up to date. `PyDLL` holds the GIL, as a change of them does.
raw_value = ctypes.PyDLL(None)["getenv"]
raw_value.restype = ctypes.c_char_p


def choice(choices: Mapping[str, T], *names: str) -> tuple[T, str] | None:
    """What the first valid one of these variables selects, and its `NAME=value` for messages."""
    for name in names:
        value = os.environ.get(name, "").strip()
        if value in choices:
            return choices[value], f"{name}={value}"
        if value:
            warn_once(f"Ignoring {name}={value}: expected one of {', '.join(choices)}.")
    return None


def native_enabled() -> bool:
    return _is_on("MLXKERNELS_NATIVE")


def autotune_enabled() -> bool:
    return _is_on("MLXKERNELS_AUTOTUNE")


def _is_on(name: str) -> bool:
    setting = choice({"0": False, "1": True}, name)
    return setting is None or setting[0]


def threads() -> int:
    """How many threads a CPU kernel may use."""
    value = os.environ.get("MLXKERNELS_THREADS", "").strip()
    if value.isdecimal() and 1 <= int(value) <= 1024:
        return int(value)
    if value:
        warn_once(f"Ignoring MLXKERNELS_THREADS={value}: expected a number from 1 to 1024.")
    return hardware.performance_cores()
