"""Sees which Python code a model runs while it is recorded, and stops at any of the user's own."""

import contextlib
import gc
import importlib
import signal
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from mlxkernels.lm.step.errors import NotRecordable

# Their code does the same again, unless a `Snapshot` shows a change.
LIBRARIES = ("mlx.", "mlx_lm.", "mlx_vlm.", "mlxkernels.")
_HELPERS = (
    "collections",
    "collections.abc",
    "functools",
    "contextlib",
    "copy",
    "typing",
    "enum",
    "abc",
    "dataclasses",
    "namedtuple_",
)
# What these call has no say in the graph, or is a plan, which holds while the step's key does.
PASSED_OVER = ["mlxkernels.runtime.", "mlxkernels.portable.", "importlib."]
PASSED_OVER += ["mlxkernels.core.", "numpy.", "_frozen_importlib.", "_frozen_importlib_external."]


@contextlib.contextmanager
def watched() -> Iterator[dict[CodeType, dict[str, Any]]]:
    """Collects the libraries' code that this thread runs, each with its globals.

    Raises:
        NotRecordable: In place of running any other code, which may count or collect something.
    """
    found: dict[CodeType, dict[str, Any]] = {}
    unwatched, passed_over, refusals = set[FrameType](), tuple(PASSED_OVER), list[NotRecordable]()

    module_class = importlib.import_module("mlx.nn").Module
    setters = {module_class.__setattr__.__code__, module_class.__delattr__.__code__}

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_back in unwatched:
            unwatched.add(frame)
        elif frame.f_code in setters:  # before it has kept a placeholder
            refusals.append(NotRecordable("it changes its own attributes"))
            raise refusals[0]
        elif frame.f_code not in found:
            module = frame.f_globals.get("__name__") or ""
            if f"{module}.".startswith(passed_over):
                unwatched.add(frame)
            elif module.startswith(LIBRARIES):
                found[frame.f_code] = frame.f_globals
            elif _is_helper(module):
                pass
            elif _handles_a_signal(frame.f_code):
                unwatched.add(frame)
            else:
                refusals.append(NotRecordable(f"it runs {frame.f_code.co_qualname} of {module}"))
                raise refusals[0]

    earlier, collects = sys.gettrace(), gc.isenabled()
    gc.disable()  # or some object's `__del__` would pass for the model's code
    sys.settrace(on_call)
    try:
        yield found
    finally:
        sys.settrace(earlier)
        unwatched.clear()
        if collects:
            gc.enable()
    if refusals:  # the model has caught it
        raise refusals[0]


def _is_helper(module: str) -> bool:
    return module in _HELPERS or module.startswith(_HELPERS[-1])


def _handles_a_signal(code: CodeType) -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is code for handler in handlers)
