"""Any architecture of transformers', shrunk to a few thousand random weights."""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

LAYERS = 4
# Configs have many names for one size. Attention's projections are always square.
SIZES = {
    32: """hidden_size n_embd d_model embed_dim dim emb_dim word_embed_proj_dim out_hidden_size
        embedding_size projection_dim lru_width attention_hidden_size vision_output_dim
        projector_input_dim projector_output_dim text_hidden_size output_dim block_dim conv_dim
        n_positions max_position_embeddings position_embedding_size""",
    64: """vocab_size vocab_size_per_layer_input mamba_d_ssm""",
    16: """head_dim d_head kv_channels v_head_dim q_lora_rank kv_lora_rank linear_key_head_dim
        linear_value_head_dim mamba_d_head mamba_head_dim global_head_dim index_head_dim
        hidden_size_per_layer_input num_position_embeddings image_size swa_head_dim qk_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size
        patch_size""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads
        linear_num_heads decoder_attention_heads encoder_attention_heads index_n_heads""",
    1: """n_group n_groups topk_group mamba_n_groups first_k_dense_replace""",
    0: """pad_token_id bos_token_id eos_token_id num_kv_shared_layers""",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers depth decoder_layers encoder_layers"
WIDTHS = """intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim n_inner
    shared_intermediate_size moe_shared_expert_intermediate_size intermediate_size_mlp d_ff dff
    ffn_hidden_size decoder_ffn_dim encoder_ffn_dim expert_ffn_hidden_size
    dense_intermediate_size"""
ALWAYS_SET = ("head_dim", "num_key_value_heads")
# What shrinking by name gets wrong.
EXCEPTIONS = {
    "llama4_text": {"num_experts_per_tok": 1, "attention_bias": False},
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
}


def shrunk(settings, width, tied):
    """`width` is the MLP's. At 32 its last matrix is square, and at 16 its fused first one is."""
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(DEPTHS.split(), LAYERS) | dict.fromkeys(WIDTHS.split(), width)
    depth = next((settings[name] for name in DEPTHS.split() if name in settings), None)
    result = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = shrunk(value, width, tied)
        elif name == "tie_word_embeddings":
            value = tied
        elif name in sizes and (isinstance(value, int) or name in ALWAYS_SET):
            value = sizes[name]
        elif isinstance(value, list) and len(value) == depth:
            kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
            has_each = all(kind in value[:LAYERS] for kind in kinds)
            value = ((value if has_each else kinds) * LAYERS)[:LAYERS]
        result[name] = value
    return result | EXCEPTIONS.get(settings.get("model_type"), {})


def as_mlx_lm_needs(settings):
    """mlx-lm reads the keys of published configs, some of which transformers has since renamed."""
    older = {"rope_theta": 1e4, "rope_scaling": None, "n_ctx": 32, "norm_topk_prob": True}
    older |= {"vocab_size": 64, "rotary_emb_base": 1e4, "rotary_pct": 0.25}
    if "num_local_experts" in settings:
        older["num_experts"] = settings["num_local_experts"]
    if "text_config" in settings:
        settings = settings | {"text_config": as_mlx_lm_needs(settings["text_config"])}
    return older | settings


def save_as_published(model, folder):
    """Some families were published in a form that transformers reads but no longer writes."""
    model.save_pretrained(folder)
    model_type, weights = model.config.model_type, {}
    for name, x in load_file(folder / "model.safetensors").items():
        if model_type == "gpt2":
            name = name.removeprefix("transformer.")
        elif model_type in ("gemma3", "llava"):
            name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
        elif model_type == "qwen3_vl_moe" and ".experts." in name:
            x = x.mT
        weights[name] = x.contiguous().clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def auto_class(model_type):
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build(model_type, width, tied):
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default.to_dict(), width, tied))
    with torch.device("meta"):
        assert auto_class(model_type).from_config(config).num_parameters() < 6e6
    model = auto_class(model_type).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for x in model.parameters():
            if x.is_floating_point():
                x.normal_(std=0.1)  # many start as constants, which would hide a mix-up
    return model
