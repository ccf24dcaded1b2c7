"""Environment variables. Each is a preference, read when it is needed."""

import os
from collections.abc import Callable, Mapping
from typing import TypeVar

from mlxkernels.core import hardware
from mlxkernels.core.errors import warn_once

T = TypeVar("T")

# The variables that can change the plan of any op.
PLANNING = ("MLXKERNELS_BACKEND", "MLXKERNELS_NATIVE", "MLXKERNELS_THREADS", "MLXKERNELS_AUTOTUNE")

# Every call looks at them. `os.environ.get` takes a microsecond for each, so a call reads the
# dictionary of bytes behind it. Should Python rename that, the public view gives the same.
raw_value: Callable[[bytes], bytes | None] = getattr(os.environ, "_data", os.environb).get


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
    return hardware.usable_cores()
