"""LFM2 and lightning attention on the Metal path, where a step is one launch, against stock."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import ArraysCache, make_prompt_cache
from mlx_lm.models.rope_utils import YarnRoPE

import mlxkernels as mk
from mlxkernels.runtime import autotune
from tests.support import models
from tests.support.cases import full
from tests.support.oracle import relative_rms
from tests.support.running import TEXT, feed

pytestmark = pytest.mark.all_kernels

KERNELS = {
    "lfm2": "mk_layers_gated_convolution",
    "lfm2_moe": "mk_layers_gated_convolution",
    "bailing_hybrid": "mk_layers_lightning_step",
    "bailing_moe_linear": "mk_layers_lightning_step",
}
families = pytest.mark.parametrize(
    "name", ["lfm2", "bailing_hybrid", full("lfm2_moe"), full("bailing_moe_linear")]
)


def assert_stocks(got, expected):
    assert relative_rms(got, expected) < 1e-5


def fused_layers(model):
    return [x for x in model.modules() if type(x).__name__ in ("ShortConv", "LinearAttention")]


@families
def test_steps_and_rollback_give_stocks_logits(gpu, name):
    model = models.build(name)
    (expected,) = feed(model, None, TEXT[:52])
    with mk.patch():
        cache = make_prompt_cache(model)

        def read(start, stop):
            gpu.launched.clear()
            assert_stocks(feed(model, cache, TEXT[start:stop])[0], expected[start:stop])

        read(0, 40)
        mk.lm.rollback(cache, 3)  # into the prompt
        read(37, 38)
        feed(model, cache, [*TEXT[38:40], *b"bad"])  # a draft, of which two tokens are right
        mk.lm.rollback(cache, 3)
        for start, stop in [(40, 41), (41, 46)]:
            read(start, stop)
            assert gpu.launched == [KERNELS[name]] * len(fused_layers(model))
        mk.lm.rollback(cache, 7)  # over several calls
        read(39, 46)


@families
def test_the_rows_of_a_padded_batch_give_what_they_give_alone(gpu, name):
    model, rows, lengths = models.build(name), [TEXT[:12], TEXT[100:112]], [7, 4]
    expected = feed(model, None, *rows)
    with mk.patch():
        caches = [make_prompt_cache(model) for _ in rows]
        cache = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
        for layer in cache:
            layer.prepare(lengths=lengths, right_padding=[0, 3])
        feed(model, cache, rows[0][:7], [*rows[1][:4], *b"pad"])
        for layer in cache:
            layer.finalize()
        got = feed(model, cache, [*rows[0][7:8], *b"bad"], rows[1][4:8])
        assert_stocks(got[1], expected[1, 4:8])
        assert set(gpu.launched) == {KERNELS[name]}
        mk.lm.rollback(cache, [3, 0])
        assert_stocks(feed(model, cache, *(row[8:9] for row in rows)), expected[:, 8:9])


def in_steps(layer, x):
    cache, turns = ArraysCache(1), "rope" in layer
    ys = [
        layer(x[:, start:stop], None, cache, *[start + 9] * turns)
        for start, stop in [(0, 1), (1, 2), (2, 7)]
    ]
    return mx.concatenate([*(y.flatten() for y in ys), cache[0].flatten()])


def test_a_scaled_rope_runs_outside_the_kernel(gpu):
    layer, x = fused_layers(models.build("bailing_hybrid"))[0], mx.random.normal((2, 7, 32))
    layer.rope = YarnRoPE(16, scaling_factor=4.0, original_max_position_embeddings=8)
    expected = in_steps(layer, x)
    with mk.patch():
        assert_stocks(in_steps(layer, x), expected)
    assert set(gpu.launched) == {KERNELS["bailing_hybrid"]}


@families
def test_stocks_layer_runs_where_it_wins_the_race(mac, name):
    layer, x = fused_layers(models.build(name))[0], mx.random.normal((2, 7, 32))
    expected = in_steps(layer, x)
    with mk.patch():
        in_steps(layer, x)
        mac.launched.clear()
        assert_stocks(in_steps(layer, x), expected)
    assert {x.winner for x in autotune.outcomes()} == {"stock"}  # which takes no time on this clock
    assert not mac.launched
