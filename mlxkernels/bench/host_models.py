"""Whole models of real width at 4 bits, each ready to decode and to sample as mlx-lm's loop does.

Their weights are all zero, and take memory only where the patch joins them.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxkernels.bench import example
from mlxkernels.bench.host_layers import Decoder, with_zero_weights

_QWEN_35B = {"vocab_size": 248320, "num_hidden_layers": 40}
_QWEN_4B = {
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
}
_NEMOTRON = {  # Nemotron 3 Nano 30B-A3B
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_hidden_layers": 52,
    "hybrid_override_pattern": list("MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME"),
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "n_groups": 8,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "n_shared_experts": 1,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "layer_norm_epsilon": 1e-5,
    "use_conv_bias": True,
    **dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"], False),
}
_SHAPES = {
    "Whole Qwen3.5-4B": example.REAL_SHAPE | _QWEN_4B,
    "Whole Qwen3.5-35B-A3B": example.EXPERTS_SHAPE | _QWEN_35B,
    "Whole Nemotron-H with experts": _NEMOTRON,
}


def _decoder(shape: dict[str, Any], keys: int) -> Decoder:
    module = importlib.import_module(f"mlx_lm.models.{shape['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(shape))
    nn.quantize(model)
    cache = with_zero_weights(model).make_cache()
    for layer in cache:
        if hasattr(layer, "keys"):
            rows = mx.zeros((1, shape["num_key_value_heads"], keys, shape["head_dim"]), mx.bfloat16)
            layer.update_and_fetch(rows, rows)
    samplers = importlib.import_module("mlx_lm.sample_utils")
    sample, tokens = samplers.make_sampler(temp=0.7, top_p=0.8, top_k=20), mx.array([[0]])

    def step() -> mx.array:
        logits = model(tokens, cache=cache)[:, -1, :]
        return sample(logits - mx.logsumexp(logits, keepdims=True))

    return Decoder(step, cache)


def builders(keys: int) -> dict[str, Callable[[], Decoder]]:
    return {title: functools.partial(_decoder, shape, keys) for title, shape in _SHAPES.items()}
