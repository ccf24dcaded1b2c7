"""Running another library's command under the patch, with our notes on standard error."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import mlxkernels as mk
from mlxkernels.lm import patch_targets, report
from mlxkernels.lm.installation import Installation
from mlxkernels.lm.patch_targets import Finder, Site

_ONLY_READ_WEIGHTS = ("convert", "fuse", "upload", "share", "moe_offload")
_log = logging.getLogger("mlxkernels")


@contextlib.contextmanager
def as_command_of(library: str, patch: mk.Patch, argv: Sequence[str]) -> Iterator[None]:
    """`argv` is what that library's own program would get: its name, a subcommand, and more."""
    finders = [] if argv[1] in _ONLY_READ_WEIGHTS else [_announcer(library, patch)]
    announcements = Installation(finders)
    with patch, mock.patch.object(sys, "argv", list(argv)), _notes_on_standard_error():
        try:
            announcements.start()
            yield
        finally:
            announcements.undo()


def _announcer(library: str, patch: mk.Patch) -> Finder:
    """Makes each model that the library loads say, in one line, what it runs on."""

    def load_model(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = stock(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        _log.info("%s", report.as_line(patch._findings(model)))
        return loaded

    def find() -> Site:
        utils = patch_targets.module("utils", library)
        changes = patch_targets.in_place(utils, "load_model", load_model)
        return Site("a model that loads says what it runs on", changes)

    return Finder(f"{library}.utils", find)


@contextlib.contextmanager
def _notes_on_standard_error() -> Iterator[None]:
    handler, level = logging.StreamHandler(), _log.level
    handler.setFormatter(logging.Formatter("[mlxkernels] %(message)s"))
    _log.setLevel(logging.INFO)
    with mock.patch.multiple(_log, handlers=[handler], propagate=False):
        try:
            yield
        finally:
            _log.setLevel(level)
