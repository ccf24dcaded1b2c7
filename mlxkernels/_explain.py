"""`mk.explain`."""

import inspect
from collections.abc import Callable
from typing import Any

from mlxkernels._call import Call
from mlxkernels._dispatch import Explanation, plan
from mlxkernels.ops import attention, causal_conv1d, gated_delta, selective_scan, ssd

__all__ = ["Explanation", "explain"]

# Each op, and the function that validates the same arguments without running anything.
_OPS: dict[Callable[..., Any], Callable[..., Any]] = {
    gated_delta.gated_delta_update: gated_delta.validate,
    selective_scan.selective_scan: selective_scan.validate,
    ssd.ssd: ssd.validate,
    causal_conv1d.causal_conv1d: causal_conv1d.validate,
    attention.attention: attention.validate,
}


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """The `backend`, `variant` and `reason` of `op(*args, **kwargs)`, without running it.

    `op` is an op or its name. Bad arguments raise what the call itself would raise.
    """
    return plan(validated(op, *args, **kwargs))


def validated(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Call:
    for function, validate in _OPS.items():
        if op is function or (isinstance(op, str) and op == function.__name__):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            return validate(**bound.arguments)
    names = ", ".join(function.__name__ for function in _OPS)
    raise ValueError(f"[explain] op is {op!r}; expected one of {names}.")
