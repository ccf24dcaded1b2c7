"""`mlxkernels.nn`, against mlx-lm's stock layers with the same weights."""

import sys

import jax.numpy as jnp
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxkernels as mk
from tests.support import models
from tests.support.oracle import relative_rms


def pair(name):
    layer = models.build(name, use_bias=False, time_step_limit=[0.0, 1e9]).layers[0]
    if name == "qwen3_5":
        ours, stock = (
            mk.nn.GatedDeltaNet(32, 2, num_value_heads=4, key_dim=32, value_dim=16),
            layer.linear_attn,
        )
    elif name == "mamba":
        ours, stock = mk.nn.Mamba(32, state_size=8, expand=1, dt_rank=4), layer.mixer
    else:
        ours, stock = mk.nn.Mamba2(32, 4, head_dim=16, state_size=8, groups=2), layer.mixer
    assert mx.isfinite(ours(mx.ones((1, 3, 32)))).all()
    ours.load_weights(tree_flatten(stock.parameters()))
    return ours, stock, mx.random.normal((2, 20, 32))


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
