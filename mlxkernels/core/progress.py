"""The line on standard error that tells a waiting user what is being done."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 5.0, 60.0  # the lines of a log are a quarter of the wait apart, within these limits

_under_way: list[Callable[[], str]] = []


@contextlib.contextmanager
def shown(activity: str | Callable[[], str], prints: bool = False) -> Iterator[None]:
    """Names the activity if it lasts. Of nested ones the innermost is named.

    A terminal or a notebook gets one line, which is redrawn and then cleared. A pipe or a file gets
    a new line now and then. So does a terminal, if the activity `prints` lines of its own.
    """
    describe = (lambda: activity) if isinstance(activity, str) else activity
    ended = threading.Event()
    reporter = threading.Thread(target=_report, args=(describe, prints, ended), daemon=True)
    _under_way.append(describe)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()
        _under_way.remove(describe)


def shown_in_logs(activity: Callable[[], str]) -> contextlib.AbstractContextManager[None]:
    """For an activity that draws a bar of its own on a terminal."""
    return contextlib.nullcontext() if _is_watched() else shown(activity)


def _report(describe: Callable[[], str], prints: bool, ended: threading.Event) -> None:
    start, pause, drawn = time.monotonic(), _QUIET_SECONDS, ""
    while not ended.wait(pause):
        seconds = time.monotonic() - start
        line = f"[mlxkernels] {seconds:.0f} s: {describe()}"
        least, most = _LOG_SECONDS
        redraws = not prints and _can_redraw()
        pause = _REDRAW_SECONDS if redraws else min(max(least, seconds / 4), most)
        if _under_way[-1] is not describe:
            continue
        if redraws:
            drawn = line[: shutil.get_terminal_size().columns - 1].ljust(len(drawn))
            _write(f"\r{drawn}")
        else:
            _write(f"{line}\n")
    if drawn:
        _write(f"\r{' ' * len(drawn)}\r")


def _can_redraw() -> bool:
    """While one of rich's bars is shown, whatever is written becomes a line above it."""
    return _is_watched() and not hasattr(sys.stderr, "rich_proxied_file")


def _is_watched() -> bool:
    """Whether standard error goes to a terminal or a notebook, and not to a log."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
