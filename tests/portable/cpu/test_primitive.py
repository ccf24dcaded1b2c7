"""The C++ kernels as an MLX primitive: its node, its memory, and stopping it."""

import contextlib
import io
import signal
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.tuner.trainer import grad_checkpoint

import mlxkernels as mk
from tests.support import arrays, models, processes
from tests.support.cases import DELTA, every_op, tokens
from tests.support.targets import NATIVE


@pytest.fixture(autouse=True)
def _on_the_host():
    with mx.stream(mx.cpu):
        yield


def test_a_call_is_one_node_that_waits_for_its_evaluation():
    case, graph = arrays.all_to("mlx", DELTA.make()), io.StringIO()
    DELTA.function(**case)  # a thread's first call also carries the rules for a transformation
    mx.export_to_dot(graph, *DELTA.function(**case))
    assert graph.getvalue().count("shape=rectangle") == 1
    assert 'label ="gated_delta"' in graph.getvalue()


@every_op
def test_a_loop_that_is_evaluated_once_leaves_alone_the_states_that_others_hold(op):
    """A state that nobody else holds is updated in place."""
    case, kept, outputs = op.make(T=12), {}, []
    state = first = mx.array(case["initial_state"])
    for t in range(12):
        y, state = op.function(**arrays.all_to("mlx", tokens(case, [t], initial_state=state)))
        outputs.append(y)
        kept |= {t: {3: state, 7: state[:], 9: state * 1}[t]} if t in (3, 7, 9) else {}
    mx.eval(outputs, state)
    NATIVE.assert_close([np.concatenate(outputs, axis=1), np.array(state)], op.oracle(**case)[:2])
    np.testing.assert_array_equal(first, case["initial_state"])
    for t, held in kept.items():
        NATIVE.assert_close([np.array(held)], [op.oracle(**tokens(case, slice(t + 1)))[1]])


def test_such_a_loop_needs_no_state_for_each_step():
    case = arrays.all_to("mlx", DELTA.make(T=1, rows=1, Hv=8, Dk=128, Dv=128))
    state = case.pop("initial_state")
    mx.eval(DELTA.function(**case, initial_state=state))
    for _ in range(64):
        state = DELTA.function(**case, initial_state=state)[1]
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(state)
    assert mx.get_peak_memory() - before < 3 * state.nbytes


def test_checkpoints_halve_the_memory_of_a_training_step(monkeypatch):
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "full_attention_interval": 4}
    model = models.build("qwen3_5", num_hidden_layers=12, **heads)
    model.train()
    text = mx.arange(251)[None]

    def peak():
        step = nn.value_and_grad(model, lambda: model(text).mean())
        mk.device.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(step())
        return mx.get_peak_memory() - before

    layer = type(model.layers[0])
    monkeypatch.setattr(layer, "__call__", layer.__call__)  # mlx-lm is about to replace it for good
    with mk.patch():
        without = peak()
        grad_checkpoint(model.layers[0])
        assert peak() < without / 2


# Without Ctrl-C each would run for hours, so the test needs no clock. The inputs take no memory.
ENDLESS = """
    import signal, sys, numpy as np, mlx.core as mx, mlxkernels as mk
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    mx.set_default_device(mx.cpu)
    xp = {"mlx": mx, "numpy": np}[%r]
    def attend(keys):
        q, k = (xp.broadcast_to(xp.ones(64), (1, n, 1, 64)).astype(xp.float32) for n in (2**14, 1))
        k = xp.broadcast_to(k, (1, keys, 1, 64))
        return mk.attention(q, k, k, num_splits=1)
    np.asarray(attend(2))
    print("ready", flush=True)
    try:
        y = attend(2**29)
        %s
    except KeyboardInterrupt:
        print("stopped", np.asarray(attend(2)).mean())
"""


@pytest.mark.skipif(mx.metal.is_available(), reason="beside a GPU the primitive does not wait")
@pytest.mark.parametrize(
    ("kind", "wait"), [("mlx", "mx.eval(y)"), ("mlx", "np.array(y)"), ("numpy", "")]
)
def test_ctrl_c_stops_a_long_call(kind, wait):
    process = processes.start(ENDLESS % (kind, wait))
    assert process.stdout.readline() == "ready\n"
    processes.wait_until_busy(process)
    process.send_signal(signal.SIGINT)
    assert processes.finish(process, timeout=30) == "stopped 1.0"


@contextlib.contextmanager
def signalled_soon(number, handler):
    previous = signal.signal(number, handler)
    timer = threading.Timer(0.02, signal.raise_signal, [number])
    try:
        timer.start()
        yield
        timer.join()
    finally:
        signal.signal(number, previous)


def long_call():
    """Its lazy results, and what they come to."""
    case = arrays.all_to("mlx", DELTA.make(T=4000, rows=1, Hv=32, Dk=128, Dv=128))
    expected = [np.array(x) for x in DELTA.function(**case)]
    return DELTA.function(**case), expected


@pytest.mark.parametrize("evaluate", [mx.eval, mx.async_eval])
def test_a_result_is_never_what_a_stopped_kernel_left(evaluate):
    results, expected = long_call()
    with (
        pytest.raises(KeyboardInterrupt),
        signalled_soon(signal.SIGINT, signal.default_int_handler),
    ):
        evaluate(results)
    np.testing.assert_equal([np.array(x) for x in results], expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_program_s_own_handler_can_save_the_results_and_exit(number):
    (y, _), (expected, _) = long_call()
    doubled, saved = 2 * y, []

    def save_and_exit(*_):
        saved.append(np.array(doubled))
        sys.exit(3)

    with pytest.raises(SystemExit), signalled_soon(number, save_and_exit):
        np.array(doubled)
    np.testing.assert_equal(saved, [2 * expected])
