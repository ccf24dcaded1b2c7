"""What a paged cache adds to MLX's graph, when that runs, and what it costs the host."""

import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import base

import mlxkernels as mk
from mlxkernels.kv import pool
from mlxkernels.lm.cache.paged import PagedLayer
from mlxkernels.runtime import first_use
from tests.support.executions import python_calls

# Nodes that only describe their input anew, and launch nothing.
VIEWS = {
    "Broadcast",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unflatten",
}


def launches_in(*arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    labels = re.findall(r'label ="(\w+)[^"]*", shape=rectangle', graph.getvalue())
    return sum(label not in VIEWS for label in labels)


def ones(*shape):
    x = mx.ones(shape, mx.bfloat16)
    mx.eval(x)
    return x


@pytest.fixture
def blank_gpu(gpu, monkeypatch):
    """Each Metal kernel is one node of the graph, and gives zeros."""
    evaluate = mx.eval

    def launch(inputs, output_shapes, output_dtypes, **rest):
        outputs = list(map(mx.zeros, output_shapes, output_dtypes))
        evaluate(outputs)
        return mx.depends(outputs, list(inputs))

    monkeypatch.setattr(mx.fast, "metal_kernel", lambda **definition: launch)
    monkeypatch.setattr(first_use, "fault", lambda kernel, signature: None)


def launches_of_a_token(cache, B):
    """Through mlx-lm's own interface, after a prompt that is long enough to be split."""
    prompt, k = ones(B, 2, 300, 64), ones(B, 2, 1, 64)
    cache.update_and_fetch(prompt, prompt)
    for _ in range(2):  # the first token also makes each kernel's constants
        keys, values = cache.update_and_fetch(k, k)
        y = base.scaled_dot_product_attention(ones(B, 8, 1, 64), keys, values, cache, 0.125, None)
        launches = launches_in(y)
        mx.eval(y)
    return launches


@pytest.mark.parametrize("B", [1, 3])
@pytest.mark.parametrize(("format", "launches"), [("int4", 11), ("bfloat16", 5)])
def test_a_token_takes_few_launches(blank_gpu, B, format, launches):
    with mk.patch():
        assert launches_of_a_token(PagedLayer({"format": format}), B) == launches


def test_rope_takes_no_further_launch_in_a_quantized_cache(blank_gpu):
    cache, k = mk.KVCache(1, 2, 64, format="int4", rope=mk.Rope()), ones(1, 1, 2, 64)
    cache.append(*[ones(1, 300, 2, 64)] * 2)
    cache.append(k, k)
    mx.eval(cache.attend(k))
    cache.append(k, k)
    assert launches_in(cache.attend(k)) == 11


@pytest.mark.parametrize("B", [1, 2])
def test_a_decode_evaluates_nothing_of_its_own(blank_gpu, B):
    cache, k, evaluate = (
        mk.KVCache(B, 1, 32, format="int8", page_size=16),
        ones(B, 1, 1, 32),
        mx.eval,
    )
    cache.append(k, k)
    evaluate(cache.attend(k))
    refused = mock.Mock(side_effect=AssertionError)
    with mock.patch.multiple(mx, eval=refused, async_eval=refused):
        for _ in range(300):
            cache.append(k, k)
            evaluate(cache.attend(k))


@pytest.mark.parametrize("attends", [False, True], ids=["only-appends", "drops-its-attentions"])
def test_a_loop_that_evaluates_nothing_piles_up_no_graph(monkeypatch, attends):
    monkeypatch.setattr(pool, "_MOST_WRITES", 10)
    cache, k, pending = mk.KVCache(1, 1, 32, page_size=64), ones(1, 1, 1, 32), []
    for _ in range(60):
        cache.append(k, k)
        if attends:
            cache.attend(k)
        pending.append(launches_in(*cache._pool.arrays))
    assert max(pending[30:]) <= max(pending[:12])
    assert any(pending) == attends
    assert np.array(cache.dequantize()).all()


@pytest.mark.parametrize("B", [1, 2])
def test_a_decode_writes_the_pool_in_place(B):
    cache, k = mk.KVCache(B, 2, 64, format="int8"), ones(B, 1, 2, 64)
    cache.append(*[ones(B, 4100, 2, 64)] * 2)
    mx.eval(cache.attend(k))
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for _ in range(10):
        cache.append(k, k)
        mx.eval(cache.attend(k))
        mx.synchronize()
    assert mx.get_peak_memory() - before < cache.nbytes / 4  # a copy of the keys is nearly half


def test_evaluating_a_layer_s_state_runs_its_writes():
    layer, k = PagedLayer({"format": "int4"}), ones(1, 2, 9, 64)
    with mk.patch():
        keys, values = layer.update_and_fetch(k, k)
        base.scaled_dot_product_attention(k, keys, values, layer, 1.0, "causal")
        layer.update_and_fetch(k, k)
    assert launches_in(*layer._cache._pool.arrays)
    mx.eval([layer.state])
    assert not launches_in(*layer._cache._pool.arrays)


def test_a_decode_step_enters_few_functions(blank_gpu):
    cache, k = mk.KVCache(1, 2, 64, format="int4"), ones(1, 1, 2, 64)
    for _ in range(3):
        counts = [
            len(python_calls(step))
            for step in (lambda: cache.append(k, k), lambda: cache.attend(k))
        ]
    assert counts[0] <= 22
    assert counts[1] <= 40  # it makes three calls: for the queries, the attention and its output


def test_a_fork_works_in_another_thread_while_its_parent_appends():
    cache, k, appended, results = mk.KVCache(1, 1, 16), ones(1, 3, 1, 16), threading.Event(), []
    cache.append(k, k)
    fork = cache.fork()

    def read():
        appended.wait(timeout=60)
        results.append(fork.attend(k).tolist())

    reader = threading.Thread(target=read)
    reader.start()
    cache.append(-k, -k)
    appended.set()
    reader.join()
    assert results == [k.tolist()]


def in_a_thread(function):
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(function).result()


def test_a_filled_cache_can_be_handed_to_another_thread():
    k = ones(1, 3, 1, 16)
    caches = [mk.KVCache(1, 1, 16) for _ in range(2)]
    caches[0].append(k, k)
    in_a_thread(lambda: caches[1].append(k, k))
    fork = caches[0].fork()
    caches[0].append(k, k)
    for cache in (*caches, fork):
        assert in_a_thread(lambda cache=cache: cache.attend(k).tolist()) == k.tolist()


def test_an_interrupted_append_leaves_no_page_behind():
    cache, k = mk.KVCache(1, 1, 16, page_size=4), ones(1, 9, 1, 16)
    cache.append(k[:, :6], k[:, :6])
    interrupted = mock.patch.object(pool.Pool, "write_tokens", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        cache.append(k, k)
    caches = {2: cache, 3: cache.fork()}
    for value, each in caches.items():
        each.append(k[:, :1] * value, k[:, :1] * value)
    for value, each in caches.items():
        assert each.dequantize()[1][0, :, 0, 0].tolist() == [1] * 6 + [value]
