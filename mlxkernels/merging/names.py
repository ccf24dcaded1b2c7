"""Reduces the names of one weight to one spelling.

An adapter names transformers' or mlx-lm's modules. A checkpoint often has other names, which each
library changes as it loads. Both names pass through the same rules, and are then compared.
"""

import functools
import re
from collections.abc import Callable

from mlxkernels.merging.json_files import Json, sections, setting

_EXPERT = r"(?P<experts>\.experts(\.\d+)?)"
_EVERY_FAMILY = {
    r"^((language_model|text_model|model|backbone|transformer|thinker)\.)+|\.weight$": "",
    r"^(bert|roberta|distilbert|deberta|electra|mpnet)\.": "",
    r"^visual\.": "vision_tower.",  # as mlx-vlm renames it
    r"^(vision|image|video)_tower\.vision_model\.": r"\1_tower.",
    r"^(embed_out|output_projection|proj_out|lm_head\.decoder)\b": "lm_head",
    r"^(text_decoder\.)?cls\.predictions\.decoder\b": "lm_head",
    r"^(text_decoder\.)?cls\.predictions\.bias$": "lm_head.bias",
    r"\.in_proj_weight$": "",  # PEFT adapts this parameter of torch's MultiheadAttention
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.switch_mlp\.": ".experts.",
    r"\.forget_gate\.": ".",
    r"\.router\.layer$": ".router",
    r"_conv\.conv$": "_conv1d",
    r"\.mlp\.input_linear$": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear$": ".mlp.experts.down_proj",
    rf"{_EXPERT}\.w1$": r"\g<experts>.gate_proj",
    rf"{_EXPERT}\.(w3|fc1)$": r"\g<experts>.up_proj",
    rf"{_EXPERT}\.(w2|fc2)$": r"\g<experts>.down_proj",
}
# By model type. These are applied after the rules above.
_ONE_FAMILY = {
    "aria_text": {r"\.experts\.up_proj$": ".experts.gate_up_proj"},
    "axk1": {r"\.mlp\.post_mlp_layernorm": ".post_mlp_layernorm"},
    "axk2": {r"\.W_down\b": ".mlp.fc1", r"\.W_up\b": ".mlp.fc2", r"\.q_b_proj": ".q_gate_proj"},
    "bailing_hybrid": {
        r"^word_embeddings$": "embed_tokens",
        r"\.attention\.dense\b": ".self_attn.o_proj",
        r"\.attention\.": ".self_attn.",
    },
    "cosmos3_omni": {
        r"^vision_tower\.": "",
        r"\.to_([qkv])\b": r".\1_proj",
        r"\.to_out\b": ".o_proj",
        r"\.norm_([qk])$": r".\1_norm",
    },
    "ctrl": {r"^w$": "embed_tokens"},
    "deepseek_v4": {
        r"^embed$": "embed_tokens",
        r"^head$": "lm_head",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        r"\.attn_norm$": ".input_layernorm",
        r"\.ffn_norm$": ".post_attention_layernorm",
        r"\.(indexer\.compressor|compressor\.indexer)\.": ".indexer.",
        r"\.w([qo]_[ab]|kv|gate)$": r".\1_proj",
        r"\.scorer\.weights_proj$": ".weights_proj",
        r"\.norm$": ".kv_norm",
        r"\.q_norm$": ".q_a_norm",
        r"\.shared_experts\.w1$": ".shared_experts.gate_proj",
        r"\.shared_experts\.w2$": ".shared_experts.down_proj",
        r"\.shared_experts\.w3$": ".shared_experts.up_proj",
    },
    "dense_granite": {
        r"\.shared_mlp\.input_linear$": ".mlp.gate_up_proj",
        r"\.shared_mlp\.output_linear$": ".mlp.down_proj",
    },
    "exaone": {
        r"^wte$": "embed_tokens",
        r"^ln_f$": "norm",
        r"^h\.": "layers.",
        r"\.attn\.attention\.out_proj": ".self_attn.o_proj",
        r"\.attn\.attention\.": ".self_attn.",
        r"\.ln_1$": ".input_layernorm",
        r"\.ln_2$": ".post_attention_layernorm",
        r"\.c_fc_0\b": ".gate_proj",
        r"\.c_fc_1\b": ".up_proj",
        r"\.c_proj\b": ".down_proj",
    },
    "hy_v3": {r"\.router\.gate$": ".gate", r"\.shared_mlp\.": ".shared_experts."},
    "hy_v4": {r"\.linear_gate\b": ".gate_proj"},
    "hyperclovax_vision_v2": {r"^vision_projector\b": "projector"},
    "laguna": {r"\.shared_expert\.": ".shared_experts.", r"\.gate\.proj$": ".gate"},
    "lfm2_moe": {
        r"\.feed_forward\.w1$": ".feed_forward.gate_proj",
        r"\.feed_forward\.w2$": ".feed_forward.down_proj",
        r"\.feed_forward\.w3$": ".feed_forward.up_proj",
    },
    "lfm3": {r"\.self_attn\.gate_proj": ".self_attn.g_proj"},
    "minicpm5_moe": {r"\.q_gate_proj": ".q_proj"},
    "mllama": {r"^vision_model\.": "vision_tower."},
    "olmo_hybrid": {
        r"\.attention_layer_norm": ".input_layernorm",
        r"\.feedforward_layer_norm": ".post_attention_layernorm",
    },
    "openai-gpt": {r"^tokens_embed$": "embed_tokens"},
    "paddleocr_vl": {r"^mlp_AR\.": "projector."},
    "phimoe": {r"\.mlp\.gate$": ".mlp.router"},
}
_EMBEDDING = re.compile(
    r"(embed_tokens|embeddings?|word_embeddings|embed_in|wte|wpe|^shared)(\.weight)?$"
)


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def families(config: Json) -> set[str]:
    """The model types whose rules apply to a model."""
    found = {str(section.get("model_type")) for section in sections(config)}
    if (outer := config.get("model_type")) in ("aria", "llama4"):
        found.add(f"{outer}_text")  # their text_config may have no model_type
    if "granitemoehybrid" in found and not setting(config, "num_local_experts"):
        found.add("dense_granite")
    return found


def speller(config: Json) -> Callable[[str], str]:
    rules = dict(_EVERY_FAMILY)
    for family in sorted(families(config)):
        rules |= _ONE_FAMILY.get(family, {})

    @functools.cache  # a model with experts has tens of thousands of names
    def spelled(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return spelled
