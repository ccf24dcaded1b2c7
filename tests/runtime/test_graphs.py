"""A call that is repeated without looking for its plan never goes stale."""

import mlx.core as mx
import pytest
from mlx_lm.models import base
from mlx_lm.models.cache import ArraysCache

import mlxkernels as mk
from mlxkernels.runtime import graphs, plans
from tests.support import models
from tests.support.oracle import relative_rms

COMPILED = graphs.compiled_apart


def decoder(name):
    layer = next(layer for layer in models.build(name).modules() if "A_log" in layer)
    return layer, ArraysCache(2)


@pytest.mark.all_kernels
def test_repeated_steps_follow_every_edit(gpu, monkeypatch):
    x, lookups, find = mx.random.normal((1, 1, 32)), [], plans.find

    def outputs():
        layer, cache = decoder("mamba2")
        found = [layer(x, None, cache) for _ in range(3)]
        lookups.clear()
        layer["A_log"][:] = -3.0
        found.append(layer(x, None, cache))
        assert not lookups
        layer.norm.eps = 0.5
        found += [layer(x, None, cache) for _ in range(2)]
        return mx.stack(found)

    with monkeypatch.context() as changes:
        changes.setattr(mx.metal, "is_available", lambda: False)
        expected = outputs()
    monkeypatch.setattr(plans, "find", lambda call: lookups.append(call) or find(call))
    with mk.patch():
        assert relative_rms(outputs(), expected) < 1e-5


@pytest.fixture
def built(gpu, monkeypatch):
    """The launches that have been built, under the real `mx.compile`. Each output is ones."""
    names = []

    def metal_kernel(name, **definition):
        def launch(inputs, output_shapes, output_dtypes, **rest):
            names.append(name)
            ones = map(mx.ones, output_shapes, output_dtypes)
            return mx.depends(list(ones), inputs)

        return launch

    monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
    monkeypatch.setattr(graphs, "compiled_apart", COMPILED)
    monkeypatch.setattr(mk.runtime.first_use, "fault", lambda kernel, signature: None)
    return names


def test_a_graph_serves_only_the_calls_of_its_plan(built, monkeypatch):
    (layer, cache), x = decoder("qwen3_5"), mx.ones((1, 1, 32))

    def launches(mask=None):
        built.clear()
        layer(x, mask, cache)
        return len(built)

    with mk.patch():
        assert [launches() for _ in range(5)] == [1, 1, 1, 0, 0]
        masked = [launches(mx.array([[True]])) for _ in range(3)]
        assert (masked, launches(), launches()) == ([1, 1, 0], 1, 0)
        with plans.watched() as found:
            assert (launches(), len(found)) == (1, 1)
        with monkeypatch.context() as changes:
            changes.setenv("GATED_DELTA_CHUNK", "1")
            assert launches()
            assert any(name.endswith("sequential") for name in built)
        layer["dt_bias"] = mx.ones(7)
        with pytest.raises(ValueError, match="decays=128"):
            launches()


def test_a_gradient_does_not_go_through_a_graph(built, monkeypatch):
    (layer, cache), x = decoder("qwen3_5"), mx.ones((1, 1, 32))
    with mk.patch():
        for _ in range(3):
            layer(x, None, cache)
        monkeypatch.setattr(graphs, "run", None)
        mx.grad(lambda x: layer(x, None, cache).sum())(x)


def test_quantized_decoding_repeats_only_a_call_that_is_the_same(calls, monkeypatch):
    q, rows = mx.random.normal((1, 2, 1, 64)), mx.random.normal((1, 1, 9, 64))

    def attend(scale=0.1, bits=4, group=64, dtype=mx.float32):
        store = mx.quantize(rows.astype(dtype), group, bits)
        given = q.astype(dtype) * 1, store, store, scale, None, group, bits
        return base.quantized_scaled_dot_product_attention(*given).astype(mx.float32)

    changes = [
        {},
        {"scale": 0.3},
        {},
        {"bits": 8},
        {},
        {"group": 32},
        {},
        {"dtype": mx.float16},
        {},
    ]
    expected = [attend(**change) for change in changes]
    monkeypatch.setenv("MLXKERNELS_BACKEND", "mlx")
    with mk.patch():
        for change, wanted in zip(changes, expected, strict=True):
            assert relative_rms(attend(**change), wanted) < 5e-3
        monkeypatch.delenv("MLXKERNELS_BACKEND")
        attend()
    assert [call.backend == "mlx" for call in calls[-2:]] == [True, False]
