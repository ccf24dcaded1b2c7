"""A layer of `mlxkernels.nn` beside mlx-lm's, with the same weights."""

import mlx.core as mx
from mlx.utils import tree_flatten

import mlxkernels as mk
from tests.support import models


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
