"""What one token costs the host on the Metal path, stock and patched. It needs no GPU."""

import json
import subprocess
import sys
from typing import Any

from mlxkernels.bench.harness import Settings, Skip, Suite, require


def _rows(settings: Settings, rounds: int) -> list[dict[str, Any]]:
    """mlx-lm decides as it is imported whether it has Metal kernels, so a new process measures."""
    require("mlx_lm")
    numbers = settings.sizes["keys"], settings.sizes["handed_back"], rounds
    command = [sys.executable, "-m", "mlxkernels.bench.host_process", *map(str, numbers)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Skip(f"its process failed: {done.stderr.strip()[-1000:]}")
    return json.loads(done.stdout.splitlines()[-1])


SUITE = Suite({"keys": 4096, "handed_back": 0}, cases=lambda settings: [], rows=_rows)
