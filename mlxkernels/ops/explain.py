"""`mk.explain`."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import AnyCall, Explanation

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

PUBLIC: dict[str, Callable[..., Any]] = {}  # each op's public function, by its name
_is_explaining = ContextVar("is_explaining", default=False)


class _Intercepted(Exception):
    """Carries a call out of its public function."""


def explainable(function: FunctionT) -> FunctionT:
    """Makes a public function known to `explain`. The function must hand its call to `run`."""
    PUBLIC[function.__name__] = function
    return function


def run(call: AnyCall) -> tuple[Any, ...]:
    """Runs a public function's call. Under `explain`, it ends that function instead."""
    if _is_explaining.get():
        raise _Intercepted(call)
    return dispatch.run(call)


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """The `backend`, `variant` and `reason` of `op(*args, **kwargs)`, without running it.

    `op` is an op or its name. Bad arguments raise what the call itself would raise.
    """
    return dispatch.explain(call_of(op, *args, **kwargs))


def call_of(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> AnyCall:
    """The call that a public function would hand to the runtime."""
    for name, function in PUBLIC.items():
        if op is function or (isinstance(op, str) and op == name):
            token = _is_explaining.set(True)
            try:
                function(*args, **kwargs)
            except _Intercepted as intercepted:
                return intercepted.args[0]
            finally:
                _is_explaining.reset(token)
    raise ValueError(f"[explain] op is {op!r}; expected one of {', '.join(PUBLIC)}.")
