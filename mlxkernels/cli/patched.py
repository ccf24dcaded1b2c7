"""Running another library's command under the patch, with our notes on standard error."""

import contextlib
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import mlxkernels as mk
from mlxkernels.cli.arguments import CommandError
from mlxkernels.core import progress
from mlxkernels.lm.patching import patch_targets, report
from mlxkernels.lm.patching.installation import Installation
from mlxkernels.lm.patching.patch_targets import MLX_LM, Finder, Site

_ONLY_READ_WEIGHTS = ("convert", "fuse", "upload", "share", "moe_offload")
_QUIET_FOR_LONG = ("convert", "fuse", "perplexity", "benchmark", "cache_prompt")
_log = logging.getLogger("mlxkernels")


@contextlib.contextmanager
def as_command_of(
    library: str, patch: mk.Patch, subcommand: str, arguments: Sequence[str]
) -> Iterator[None]:
    """Inside, that library's own program finds this command line, and runs patched."""
    argv = [f"mlxkernels {library.removeprefix('mlx_')} {subcommand}", subcommand, *arguments]
    finders = [] if subcommand in _ONLY_READ_WEIGHTS else [_announcer(library, patch)]
    finders += [Finder(f"{MLX_LM}.generate", _find_prefill)] if subcommand == "generate" else []
    announcements = Installation(finders)
    waiting = progress.shown(f"{subcommand} is running", prints=True)
    with (
        patch,
        mock.patch.object(sys, "argv", argv),
        _notes_on_standard_error(),
        waiting if subcommand in _QUIET_FOR_LONG else contextlib.nullcontext(),
    ):
        try:
            announcements.start()
            yield
        except ValueError as error:
            if "requires a subcommand" not in str(error):
                raise
            title = library.replace("_", "-")  # it would answer with a traceback
            raise CommandError(f"{title} has no {subcommand!r}: {error}") from None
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


def _find_prefill() -> Site:
    generate = patch_targets.module("generate")
    stock = generate.stream_generate

    def stream_generate(*args: Any, **kwargs: Any) -> Iterator[Any]:
        responses = stock(*args, **kwargs)
        with progress.shown("reading the prompt"):
            first = list(itertools.islice(responses, 1))
        yield from first
        yield from responses

    return Site("a long prompt shows progress", [(generate, "stream_generate", stream_generate)])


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
