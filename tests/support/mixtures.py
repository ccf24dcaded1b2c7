"""Small quantized models with experts, whose routers meet ties."""

import importlib

import mlx.core as mx
import mlx.nn as nn

from tests.support import models

_QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "shared_expert_intermediate_size": 64}
_QWEN |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
_DEEPSEEK = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_shared_experts": 1}
_DEEPSEEK |= {"n_group": 4, "topk_group": 2, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
_NEMOTRON = models.CONFIGS["nemotron_h"] | _DEEPSEEK | {"hybrid_override_pattern": list("ME*E")}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 64}
_GLM = {"first_k_dense_replace": 0, "rope_scaling": None, "use_qk_norm": True}
_GLM |= {"attention_bias": False, "partial_rotary_factor": 0.5}

CONFIGS = {
    "qwen3_5_moe": models.CONFIGS["qwen3_5"] | _QWEN,
    "nemotron_h": _NEMOTRON,
    "qwen3_moe": _QWEN | {"norm_topk_prob": False},
    "qwen2_moe": _QWEN,
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 32, "kv_lora_rank": 32},
    "glm4_moe": _DEEPSEEK | _GLM | {"n_shared_experts": None, "n_group": 1},
    "gpt_oss": models.OTHERS["gpt_oss"] | {"num_local_experts": 8, "num_experts_per_tok": 3},
}


def blocks_of(model):
    return [x for x in model.modules() if "switch_mlp" in x or "experts" in x]


def build(name, bits=4, **changes):
    """The gate has each of its rows twice, so the third choice is always one of two equals."""
    mx.random.seed(0)
    module = importlib.import_module(f"mlx_lm.models.{name}")
    config = models.BASE | CONFIGS[name] | {"model_type": name} | changes
    model = module.Model(module.ModelArgs.from_dict(config))
    for block in blocks_of(model):
        gate = block.get("gate", block.get("router"))
        for key, x in gate.items():
            gate[key] = mx.tile(0.2 * mx.random.normal(x[:4].shape), (2, 1)[: x.ndim])
        for layer in block.get("experts", {}).values():
            if "bias" in layer:
                layer.weight, layer.bias = 10 * layer.weight, mx.random.normal(layer.bias.shape)
        if bits:
            nn.quantize(block, 32, bits, mode="mxfp4" if name == "gpt_oss" else "affine")
    model.eval()
    mx.eval(model.parameters())
    return model
