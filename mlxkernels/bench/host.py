"""What one token costs the host on the Metal path, stock and patched. It needs no GPU."""

import json
import subprocess
import sys

from rich.console import Console

from mlxkernels.bench.harness import Row, Settings, Suite, require, show_table


def _rows(settings: Settings, rounds: int) -> list[Row]:
    """mlx-lm decides as it is imported whether it has Metal kernels, so a new process measures."""
    require("mlx_lm")
    numbers = settings.sizes["keys"], settings.sizes["handed_back"], rounds
    # As `__main__`, its stand-ins would pass for a user's code, and no step would be recorded.
    command = [sys.executable, "-c", f"import mlxkernels.bench.host_process as x; x.main{numbers}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"the host suite's process failed: {done.stderr.strip()[-1000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _show(rows: list[Row], console: Console) -> None:
    cells = []
    for row in rows:
        stock, patched = row["stock_us"], row["patched_us"]
        times = f"{stock:.0f}", f"{patched:.0f}", f"{patched / stock:.2f}"
        cells.append(
            [row["name"], *times, str(row["stock_launches"]), str(row["patched_launches"])]
        )
    headings = "stock us", "patched us", "ratio", "stock\nlaunches", "patched\nlaunches"
    show_table(console, ["One token", *headings], cells)
    console.print("\nThis is the host's time to build Metal's graph. No kernel has run.\n")


SUITE = Suite({"keys": 4096, "handed_back": 0}, rows=_rows, show_rows=_show)
