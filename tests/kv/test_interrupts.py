"""Ctrl-C at every line of a change to a cache."""

import itertools
import signal
import sys

import numpy as np
import pytest

import mlxkernels as mk
from tests.support import arrays
from tests.support.cases import full


@pytest.fixture(autouse=True)
def _ctrl_c():
    """A job that a shell script starts in the background would ignore the signal."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def interrupted(function, at):
    """Sends SIGINT before that line of the cache's code. False if the function ends earlier."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if "/mlxkernels/kv/" not in frame.f_code.co_filename:
            return None
        if event in ("line", "return") and next(lines) == at:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize(("kind", "step"), [("mlx", 5), ("jax", 7)])
@pytest.mark.parametrize("format", ["float16", full("int8")])
def test_an_append_happens_whole_or_not_at_all(kind, step, format):
    def append(cache, value, count):
        k = arrays.to_library(np.full((1, count, 1, 16), value, np.float32), kind)
        cache.append(k, k)

    def held(cache):
        return np.round(np.array(cache.dequantize()[1]))[0, :, 0, 0].tolist()

    for at in itertools.count(0, step):
        cache = mk.KVCache(1, 1, 16, page_size=4, format=format)
        append(cache, 1, 6)
        earlier = cache.fork()
        was_interrupted = interrupted(lambda cache=cache: append(cache, 2, 9), at)
        before, fork = held(cache), cache.fork()
        assert before in ([1] * 6, [1] * 6 + [2] * 9)
        append(cache, 3, 1)
        append(fork, 4, 1)
        assert [held(x) for x in (earlier, cache, fork)] == [[1] * 6, [*before, 3], [*before, 4]]
        if not was_interrupted:
            break
    assert at > 50
