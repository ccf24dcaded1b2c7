"""Running code in a new interpreter."""

import os
import socket
import subprocess
import sys
import textwrap
import time

import psutil


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def start(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_until_busy(process):
    """Until it has computed for a further third of a second, so that it is inside its long call."""
    watched = psutil.Process(process.pid)
    start = watched.cpu_times().user
    while process.poll() is None and watched.cpu_times().user < start + 0.3:
        time.sleep(0.02)


def finish(process, timeout=600):
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def python(code, **environment):
    return finish(start(code, **environment))
