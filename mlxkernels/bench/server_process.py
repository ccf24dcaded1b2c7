"""Runs `mlxkernels lm server` in a process of its own, on loopback, and talks to it."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlxkernels.bench.harness import Wrong

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 1800


class Reply(NamedTuple):
    text: str
    tokens: int
    reused: int  # of the prompt's tokens
    first_token_seconds: float


@contextlib.contextmanager
def running(arguments: Sequence[str | Path], log: Path) -> Iterator[int]:
    """Gives its port once it listens. At the end it is killed."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlxkernels", "lm", *arguments, "--host", _HOST]
    with log.open("w") as output:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=output, stderr=output)
    try:
        while not _is_listening(port):
            if process.poll() is not None:
                raise Wrong(f"the server has ended:\n{log.read_text()}")
            time.sleep(0.1)
        yield port
    finally:
        process.kill()
        process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def chat(port: int, fields: dict[str, Any]) -> Reply:
    """Streams one reply."""
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    began, times, chunks = time.perf_counter(), [], []
    with contextlib.closing(http.client.HTTPConnection(_HOST, port, _TIMEOUT_SECONDS)) as server:
        server.request("POST", "/v1/chat/completions", body)
        for line in server.getresponse():
            if line.startswith((b"data: {", b"{")):
                chunks.append(json.loads(line.removeprefix(b"data: ")))
                times.append(time.perf_counter() - began)
    if not chunks or "usage" not in chunks[-1]:
        raise Wrong(f"the server did not finish a reply: {chunks[-1:]}")
    text = "".join(x["choices"][0]["delta"].get("content", "") for x in chunks[:-1])
    usage = chunks[-1]["usage"]
    reused = usage["prompt_tokens_details"]["cached_tokens"]
    return Reply(text, usage["completion_tokens"], reused, times[0])
