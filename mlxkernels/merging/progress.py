"""Shows how far a merge is: as a bar on a terminal, and as an occasional line in a pipe."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def progress_bar(is_wanted: bool) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    is_drawn = is_wanted and console.is_terminal
    bar = Progress(*columns, console=console, transient=True, disable=not is_drawn)
    finished = threading.Event()
    if is_wanted and not is_drawn:
        threading.Thread(target=_print_lines, args=(bar, finished), daemon=True).start()
    try:
        with bar:
            yield bar
    finally:
        finished.set()


def _print_lines(bar: Progress, finished: threading.Event) -> None:
    while not finished.wait(SECONDS_BETWEEN_LINES):
        for task in bar.tasks:
            line = f"{task.description} ({task.percentage:.0f}% of the weights are written)"
            print(line, file=sys.stderr, flush=True)
