"""A Qwen3.5 with a vision tower and random weights, as transformers saves it.

`python -m tests.support.vision` times its prefill in mlx-vlm at a real width, stock and patched.
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import mlxkernels as mk

SPECIAL = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
SMALL_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def save_tokenizer(folder):
    """It has a token for each byte, and Qwen's special ones. Returns their numbers."""
    transformers = pytest.importorskip("transformers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    raw.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return {name: raw.token_to_id(f"<|{name}|>") for name in SPECIAL}


def save_qwen(folder, text=SMALL, tower=SMALL_TOWER, dtype="float32"):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ids, pairs = save_tokenizer(folder), text["head_dim"] // 8
    rope = {"rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.25}
    rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    more = {"rope_parameters": rope, "eos_token_id": ids["im_end"], "initializer_range": 0.1}
    config = transformers.Qwen3_5Config(
        text_config=more | text,
        vision_config=tower | {"out_hidden_size": text["hidden_size"]},
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # slow decay, so that the state matters
                parameter.uniform_(-2.5, -1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    images = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 64 * 64}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def save_image(path, side=96, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    pytest.importorskip("PIL.Image").fromarray(pixels).save(path)
    return str(path)


def report():
    """A prompt with an image at Qwen3.5-0.8B's widths, cut to four layers and two in the tower."""
    import mlx.core as mx
    import mlx_vlm

    text = {"vocab_size": 32768, "hidden_size": 1024, "intermediate_size": 3584}
    text |= {"num_attention_heads": 8, "head_dim": 256, "initializer_range": 0.02}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    tower = {"depth": 2, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
    with tempfile.TemporaryDirectory() as name:
        folder = save_qwen(Path(name), SMALL | text, tower, "bfloat16")
        model, processor = mlx_vlm.load(name)
        images = [save_image(folder / "image.png", side=256)]
        prompt = mlx_vlm.apply_chat_template(processor, model.config, "What is it?", num_images=1)

        def prefill():
            start = time.perf_counter()
            step = next(mlx_vlm.stream_generate(model, processor, prompt, images, max_tokens=1))
            logprobs = np.array(step.logprobs.astype(mx.float32))
            return time.perf_counter() - start, logprobs, step.prompt_tokens

        for _ in range(2):
            stock, expected, tokens = prefill()
            with mk.patch():
                _, got, _ = prefill()
                assert np.corrcoef(got, expected)[0, 1] > 0.99
                ours = prefill()[0]
            print(
                f"{tokens} tokens: stock {stock:.2f} s, patched {ours:.2f} s, {stock / ours:.0f}x"
            )


if __name__ == "__main__":
    report()
