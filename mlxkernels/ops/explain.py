"""`mk.explain`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from mlxkernels.runtime import dispatch
from mlxkernels.runtime.call import AnyCall, Explanation

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Public(NamedTuple):
    """An op's public function, and the one that turns the same arguments into a call."""

    function: Callable[..., Any]
    to_call: Callable[..., AnyCall]


PUBLIC: dict[str, Public] = {}  # by the op's name


def explained_by(to_call: Callable[..., AnyCall]) -> Callable[[FunctionT], FunctionT]:
    """Makes a public function known to `explain`, and leaves it as it is."""

    def register(function: FunctionT) -> FunctionT:
        PUBLIC[function.__name__] = Public(function, to_call)
        return function

    return register


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """The `backend`, `variant` and `reason` of `op(*args, **kwargs)`, without running it.

    `op` is an op or its name. Bad arguments raise what the call itself would raise.
    """
    return dispatch.explain(call_of(op, *args, **kwargs))


def call_of(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> AnyCall:
    """The call that a public function would hand to the runtime."""
    for name, (function, to_call) in PUBLIC.items():
        if op is function or (isinstance(op, str) and op == name):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            return to_call(**bound.arguments)
    raise ValueError(f"[explain] op is {op!r}; expected one of {', '.join(PUBLIC)}.")
