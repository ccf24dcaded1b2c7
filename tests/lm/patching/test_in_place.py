"""An array that a program changes in place has its new value in the next call."""

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import base

import mlxkernels as mk
from tests.support import models
from tests.support.oracle import relative_rms

PROMPT, TOKEN = mx.array([list(b"in place")]), mx.array([[7]])


def logits_after_a_change(name, change):
    model = models.build(name)
    cache = model.make_cache()
    for tokens in (PROMPT, TOKEN, TOKEN, TOKEN):
        mx.eval(model(tokens, cache=cache))
    change(model)
    return mx.concatenate([model(TOKEN, cache=cache) for _ in range(2)])


def in_place(model):
    for _, x in tree_flatten(model.parameters()):
        x *= 1.25


def by_replacing(model):
    model.apply(lambda x: x * 1.25)


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5"])
def test_a_weight(name):
    expected = logits_after_a_change(name, by_replacing)
    with mk.patch():
        assert relative_rms(logits_after_a_change(name, in_place), expected) < 1e-4


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5"])
@pytest.mark.parametrize("change", [in_place, by_replacing])
def test_going_back_gives_each_token_the_weights_that_it_had(name, change):
    def run(taken_back):
        model = models.build(name)
        cache = model.make_cache()
        for tokens in (PROMPT, TOKEN, TOKEN):
            mx.eval(model(tokens, cache=cache))
        change(model)
        for _ in range(2 + taken_back):
            mx.eval(model(TOKEN, cache=cache))
        if taken_back:
            mk.lm.rollback(cache, taken_back)
        return model(TOKEN, cache=cache)

    expected = run(0)
    with mk.patch():
        assert relative_rms(run(1), expected) < 1e-4


def rope(x, scale):
    return mx.fast.rope(x, 32, traditional=False, base=100.0, scale=scale, offset=3)


def rope_by_its_base(x, base):
    return mx.fast.rope(x, 32, traditional=False, base=base, scale=1.0, offset=3)


def attention(x, scale):
    return mx.fast.scaled_dot_product_attention(x, x, x, scale=scale)


def quantized_attention(x, scale):
    stored = mx.quantize(x, 32, 8)
    return base.quantized_scaled_dot_product_attention(x * 1, stored, stored, scale, None, 32, 8)


@pytest.mark.parametrize("function", [rope, rope_by_its_base, attention, quantized_attention])
def test_an_array_in_place_of_a_number(function):
    x, number = 0.3 * mx.random.normal((1, 2, 5, 32)), mx.array(0.5)
    expected = function(x, 2.0)
    with mk.patch():
        function(x, number)
        number *= 4
        assert relative_rms(function(x, number), expected) < 1e-5
