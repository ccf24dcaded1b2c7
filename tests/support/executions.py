"""Which kernels really ran. Every kernel that a plan binds reports here whenever it is called."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import mlxkernels as mk
from mlxkernels.core.op import IN_PARTS, Role
from mlxkernels.lm.step import watching
from mlxkernels.runtime import binding, graphs


class Ran(NamedTuple):
    op: str
    backend: str
    variant: str
    direction: str
    tokens: int


_listeners = []


def _never():
    return False


@contextlib.contextmanager
def recording():
    ran = []
    _listeners.append(ran)
    try:
        with mock.patch.object(graphs, "may_run", _never):  # a graph calls no kernel again
            yield ran
    finally:
        _listeners[:] = [other for other in _listeners if other is not ran]


def install():
    bind = binding.bind

    def bind_reporting(backend, kernel, signature, again):
        if kernel.variant == IN_PARTS:
            return bind(backend, kernel, signature, again)

        def reporting(signature):
            run, tokens = kernel.bind(signature), signature.op.first(signature.specs, Role.TOKENS)
            event = Ran(
                kernel.op.name, backend.name, kernel.variant, kernel.direction, tokens.shape[1]
            )

            def run_and_report(*arguments):
                for ran in _listeners:
                    ran.append(event)
                return run(*arguments)

            return run_and_report

        return bind(backend, dataclasses.replace(kernel, bind=reporting), signature, again)

    binding.bind = bind_reporting
    watching.PASSED_OVER.append(__name__)  # it is part of a plan, and not the code of a model


PACKAGE = str(Path(mk.__file__).parent)


def python_calls(function):
    """The names of the package's own functions that one call of `function` enters."""
    entered = []

    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            entered.append(frame.f_code.co_qualname)

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return entered
