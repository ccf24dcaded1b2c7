"""What one token costs the host on the Metal path, stock and patched. It needs no GPU."""

import json
import subprocess
import sys
from typing import Any

from mlxkernels.bench.harness import Settings, Skip, Suite, require


def _rows(settings: Settings, rounds: int) -> list[dict[str, Any]]:
    """mlx-lm decides as it is imported whether it has Metal kernels, so a new process measures."""
    require("mlx_lm")
    module, keys = "mlxkernels.bench.host_process", settings.sizes["keys"]
    command = [sys.executable, "-m", module, str(keys), str(rounds)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Skip(f"its process failed: {done.stderr.strip()[-1000:]}")
    return json.loads(done.stdout.splitlines()[-1])


SUITE = Suite({"keys": 4096}, cases=lambda settings: [], rows=_rows)
