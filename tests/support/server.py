"""Runs mlx-lm's server on loopback."""

import contextlib

from mlxkernels.bench import server_process


@contextlib.contextmanager
def server(log, before, after):
    with server_process.running([*before, "server", *after], log) as port:
        yield f"http://127.0.0.1:{port}/v1/completions"
