"""A patched recurrent layer sees what changes between two tokens."""

import copy
import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

import mlxkernels as mk
from tests.support import models
from tests.support.oracle import relative_rms

families = pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mamba2"])


def decode(model, cache, text):
    """The logits after the last of these tokens, which are fed one at a time."""
    for token in text:
        logits = model(mx.array([[token]]), cache=cache)
    return np.array(logits)


def halve_the_weights(model, cache):
    model.apply(lambda x: x / 2 if x.ndim > 1 else x)
    return cache


def add_or_drop_the_convolutions_biases(model, cache):
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d) and layer.pop("bias", None) is None:
            layer.bias = mx.ones(len(layer.weight))
    return cache


@families
@pytest.mark.parametrize(
    "change",
    [
        halve_the_weights,
        add_or_drop_the_convolutions_biases,
        lambda model, cache: copy.deepcopy(cache),
        lambda model, cache: pickle.loads(pickle.dumps(cache)),
    ],
    ids=["weights", "biases", "deepcopy", "pickle"],
)
def test_a_change_between_two_tokens_gives_stock_logits(name, change):
    def run():
        model = models.build(name)
        cache = make_prompt_cache(model)
        decode(model, cache, b"first")
        return decode(model, change(model, cache), b"then")

    expected = run()
    with mk.patch():
        assert relative_rms(run(), expected) < 1e-5


@families
def test_two_tokens_after_single_ones_give_stock_logits(name):
    def run():
        model = models.build(name)
        cache = make_prompt_cache(model)
        decode(model, cache, b"first")
        return np.array(model(mx.array([list(b"so")]), cache=cache))

    expected = run()
    with mk.patch():
        assert relative_rms(run(), expected) < 1e-5


@pytest.mark.parametrize(
    ("mask", "error"),
    [(mx.array([[True]]), ValueError), (mx.ones((2, 1)), TypeError), ([[1], [1]], TypeError)],
    ids=["one row", "floats", "a list"],
)
def test_a_bad_mask_after_good_ones_is_refused(mask, error):
    layer, cache = models.build("qwen3_5").layers[0].linear_attn, ArraysCache(2)
    x = mx.ones((2, 1, 32))
    with mk.patch():
        for _ in range(3):
            layer(x, mx.ones((2, 1), mx.bool_), cache)
        with pytest.raises(error, match="mask"):
            layer(x, mask, cache)


@families
def test_a_new_variable_between_two_tokens_is_obeyed(name, calls, monkeypatch):
    model = models.build(name)
    with mk.patch():
        cache = make_prompt_cache(model)
        decode(model, cache, b"first")
        assert "mlx" not in {call.backend for call in calls}
        calls.clear()
        monkeypatch.setenv("MLXKERNELS_BACKEND", "mlx")
        decode(model, cache, b"t")
    assert {call.backend for call in calls} == {"mlx"}
