"""`mlxkernels.nn`, against mlx-lm's stock layers with the same weights."""

import sys

import jax.numpy as jnp
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxkernels as mk
from tests.support.nn_layers import pair
from tests.support.oracle import relative_rms

pytestmark = pytest.mark.parametrize("name", ["qwen3_5", "mamba", "mamba2"])


def test_outputs_and_gradients(name):
    ours, stock, x = pair(name)
    assert relative_rms(ours(x), stock(x, None)) < 1e-5
    got, expected = (
        dict(tree_flatten(nn.value_and_grad(m, lambda m=m: (m(x, None) * x).sum())()[1]))
        for m in (ours, stock)
    )
    for key, gradient in expected.items():
        assert relative_rms(got[key], gradient) < 1e-4, key


@pytest.mark.parametrize("with_mlx_lm", [False, True])
def test_a_cache_and_a_mask(name, monkeypatch, with_mlx_lm):
    ours, stock, x = pair(name)
    if not with_mlx_lm:
        monkeypatch.setitem(sys.modules, "mlx_lm.models.cache", None)
    cache, padding = ours.make_cache(), mx.full((2, 3, 32), float("nan"))
    ours(mx.concatenate([x[:, :15], padding], axis=1), mx.tile(mx.arange(18) < 15, (2, 1)), cache)
    y = mx.concatenate([ours(x[:, t : t + 1], cache=cache) for t in range(15, 20)], axis=1)
    assert relative_rms(y, stock(x, None)[:, 15:]) < 1e-5


def test_it_rolls_back_under_the_patch(name):
    ours, stock, x = pair(name)
    with mk.patch():
        cache = ours.make_cache()
        ours(x, cache=cache)
        mk.lm.rollback([cache], 4)
        y = ours(x[:, 16:], cache=cache)
    assert relative_rms(y, stock(x, None)[:, 16:]) < 1e-5


def test_mistakes(name):
    ours = pair(name)[0]
    with pytest.raises(ValueError, match=r"x has shape \(3, 32\); expected \[B, T, 32\]"):
        ours(mx.ones((3, 32)))
    with pytest.raises(ValueError, match="conv_size is 0; expected at least 1"):
        type(ours)(*[8] * (1 if name == "mamba" else 2), conv_size=0)


@pytest.mark.parametrize("xp", [jnp, np])
def test_an_array_of_another_library_is_refused_by_name(name, xp):
    with pytest.raises(TypeError, match="expected an MLX array"):
        pair(name)[0](xp.ones((1, 4, 32), "float32"))
