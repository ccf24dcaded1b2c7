"""Small models of transformers, with PEFT adapters. Without those, importing this skips."""

import pytest

import mlxkernels as mk
from tests.support.oracle import relative_rms

torch, peft, transformers = map(pytest.importorskip, ("torch", "peft", "transformers"))
Auto = transformers.AutoModelForCausalLM
SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
}
TIED = {"tie_word_embeddings": True}


def adapted(folder, model_type, sizes, options, vocabulary=None):
    """Saves a base and a trained-looking adapter, and returns PEFT's model."""
    torch.manual_seed(0)
    model = Auto.from_config(transformers.AutoConfig.for_model(model_type, **SMALL | sizes))
    # Qwen3.5's published checkpoints have stacked experts, and mlx-lm reads no others.
    by_expert = model_type != "qwen3_5_moe_text"
    model.save_pretrained(folder / "base", max_shard_size="20KB", save_original_format=by_expert)
    model = Auto.from_pretrained(folder / "base")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return trained(model, folder, options)


def trained(model, folder, options, size=0.1):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for x in filter(lambda x: x.requires_grad, model.parameters()):
            x += size * torch.randn_like(x)
    model.save_pretrained(folder / "adapter")
    return model.eval()


ASKS_FOR_TYING = {"ensure_weight_tying": True}
Vision, Translator = transformers.AutoModelForImageTextToText, transformers.AutoModelForSeq2SeqLM
TOKENS = torch.arange(3, 9)[None]


def saved(folder, auto, model_type, **sizes):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    model.save_pretrained(folder / "base")
    return auto.from_pretrained(folder / "base")


def merge(folder):
    return mk.merge_adapter(folder / "base", folder / "adapter", folder / "out")


def assert_as_trained(folder, auto, model, **inputs):
    merged, problems = auto.from_pretrained(merge(folder).folder, output_loading_info=True)
    assert not problems["missing_keys"]
    if "input_features" not in inputs:
        inputs["input_ids"] = TOKENS
    with torch.no_grad():
        got, expected = (m(**inputs)[0] for m in (merged, model))
    assert relative_rms(got, expected) < 1e-5
