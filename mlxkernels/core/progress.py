"""The line that tells a waiting user what is being compiled."""

import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.25


def wait_visibly(jobs: Mapping[str, Sequence[Future[Path]]]) -> None:
    """Waits for all jobs. After a second, one line names those that are still running."""
    start = time.monotonic()
    everything = [job for group in jobs.values() for job in group]
    shown = ""
    try:
        while wait(everything, _REDRAW_SECONDS).not_done:
            seconds = time.monotonic() - start
            if seconds >= _QUIET_SECONDS and _has_audience():
                names = [name for name, group in jobs.items() if not all(x.done() for x in group)]
                line = f"mlxkernels: first use, {seconds:.0f} s: compiling {', '.join(names)}"
                shown = line[: shutil.get_terminal_size().columns - 1].ljust(len(shown))
                _draw(shown)
    finally:
        if shown:
            _draw(" " * len(shown) + "\r")


def _has_audience() -> bool:
    """Whether standard error goes to a terminal or a notebook, and not to a log."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def _draw(text: str) -> None:
    print(f"\r{text}", end="", file=sys.stderr, flush=True)
