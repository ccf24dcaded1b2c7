"""Choosing among an op's Metal variants, the same way on a GPU and in the simulator."""

from collections.abc import Callable
from typing import Any

from mlxkernels import _tuning
from mlxkernels._call import Call, Choice, load
from mlxkernels._errors import UnsupportedError, warn_once


def kernels(call: Call) -> Any:
    """The module that lists and launches the call's kernels: the op's forward or backward ones.

    It has `VARIANTS` in the order of stepping down, `refusal` and `run`. It may have `preferred`,
    to start further down, and `STAND_INS` for variants that it lacks.
    """
    return load(f"metal.{call.module}.{'backward' if call.cotangents else 'forward'}")


def choose(call: Call, obstacle: Callable[[Call, str], str | None]) -> Choice:
    """The variant asked for, or else the best one that works.

    `obstacle` says why the device cannot run a variant, or returns None.
    """
    op = kernels(call)

    def refusal(variant: str) -> str | None:
        return op.refusal(variant, call) or obstacle(call, variant)

    if (wish := call.variant) is not None:
        name = getattr(op, "STAND_INS", {}).get(wish.name, wish.name)
        reason = refusal(name)
        if reason is None:
            return Choice(name, wish.source)
        if wish.binding:
            raise UnsupportedError(f"{wish.source} names the {name} kernel, but {reason}")
        warn_once(f"[{call.op}] Ignoring {wish.source}: {reason}.")

    best, why = op.VARIANTS[0], "the first kernel that fits"
    if hasattr(op, "preferred"):
        best, why = op.preferred(call.inputs)
    if (timed := _tuning.winner("metal", call)) and timed.variant in op.VARIANTS:
        best, why = timed.variant, f"`mlxkernels tune` found it fastest at T={timed.tokens}"
    reasons: list[str] = []
    for variant in op.VARIANTS[op.VARIANTS.index(best) :]:
        if (reason := refusal(variant)) is None:
            return Choice(variant, "; ".join([why, *reasons]))
        reasons.append(reason)
    raise UnsupportedError("; ".join(dict.fromkeys(reasons)))
