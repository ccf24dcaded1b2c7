"""Runs mlx-lm's server on loopback."""

import contextlib
import socket
import subprocess
import sys
import time

from tests.support import processes


@contextlib.contextmanager
def server(log, before, after):
    port = processes.free_port()
    command = [sys.executable, "-m", "mlxkernels", "lm", *before, "server", *after]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=output, stderr=output
        )
    try:
        for _ in range(600):
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1/completions"
    finally:
        process.kill()
        process.wait()
