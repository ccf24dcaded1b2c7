"""Environment variables. Each is a preference, read when it is needed."""

import os
from collections.abc import Mapping
from typing import TypeVar

from mlxkernels._errors import warn_once

T = TypeVar("T")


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
    setting = choice({"0": False, "1": True}, "MLXKERNELS_NATIVE")
    return setting is None or setting[0]


def threads() -> int:
    """How many threads a CPU kernel may use."""
    value = os.environ.get("MLXKERNELS_THREADS", "").strip()
    if value.isdecimal() and 1 <= int(value) <= 1024:
        return int(value)
    if value:
        warn_once(f"Ignoring MLXKERNELS_THREADS={value}: expected a number from 1 to 1024.")
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
