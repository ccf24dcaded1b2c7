"""A Qwen3.5 with random weights that is quick to build, and real text for it to read as bytes."""

import importlib
from typing import Any

from mlxkernels.core.arrays import namespace


def small_qwen(Hk: int = 16, Hv: int = 32, D: int = 128) -> Any:
    """Qwen3.5-4B's heads and its pattern of layers, around a narrow residual stream."""
    mx, qwen = namespace("mlx"), importlib.import_module("mlx_lm.models.qwen3_5")
    config = {
        "model_type": "qwen3_5",
        "vocab_size": 256,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": Hk,
        "linear_num_value_heads": Hv,
        "linear_key_head_dim": D,
        "linear_value_head_dim": D,
    }
    mx.random.seed(0)
    model = qwen.Model(qwen.ModelArgs.from_dict(config))
    for layer in model.layers:
        if layer.is_linear:
            # Slow decay, so that agreement depends on the whole state and not the last few tokens.
            layer.linear_attn.A_log = mx.linspace(-7, -1, Hv)
    model.eval()
    mx.eval(model.parameters())
    return model


def text() -> str:
    """Part of Python's language reference."""
    return importlib.import_module("pydoc_data.topics").topics["types"]
