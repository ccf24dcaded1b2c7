"""From chat data to a GGUF file, with the commands that a user types, on a small Qwen3.5."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import vision

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not os.environ.get("MLXKERNELS_LLAMA_CPP"),
        reason="needs MLXKERNELS_LLAMA_CPP to name llama.cpp's source",
    ),
]

ANSWERS = {"Name a colour.": "Blue", "Name an animal that lives in water.": "Fish"}


def run(*arguments):
    command = [sys.executable, "-m", "mlxkernels", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def save_original(folder):
    """The converter accepts only tokenizers that it knows. Its source has Qwen's vocabulary."""
    gguf, transformers = map(pytest.importorskip, ("gguf", "transformers"))
    source = Path(os.environ["MLXKERNELS_LLAMA_CPP"])
    source = source if source.is_dir() else source.parent
    fields = gguf.GGUFReader(source / "models" / "ggml-vocab-qwen35.gguf").fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    tokenizer = transformers.Qwen3_5Tokenizer(
        vocab={token: number for number, token in enumerate(tokens)},
        merges=[tuple(pair.split(" ")) for pair in merges],
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=vision.TEMPLATE,
    )
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    vision.save_qwen(folder, vision.SMALL | sizes)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_chats(folder):
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in ANSWERS.items()
    ]
    folder.mkdir()
    for name in ("train", "valid"):
        lines = [json.dumps({"messages": chat}) + "\n" for chat in chats]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return chats


def test_quantize_fine_tune_merge_and_export(tmp_path):
    torch, transformers, llama_cpp = map(
        pytest.importorskip, ("torch", "transformers", "llama_cpp")
    )
    original, quantized, data, adapter, out = (
        tmp_path / name for name in ("the original", "quantized", "data", "adapter", "merged")
    )
    tokenizer, chats = save_original(original), save_chats(data)

    run("lm", "convert", "--hf-path", original, "--mlx-path", quantized, "-q")
    run(
        *("lm", "lora", "--train", "--model", quantized, "--data", data, "--adapter-path", adapter),
        *("--pack", "--mask-prompt", "--num-layers", 4, "--batch-size", 2, "--val-batches", 1),
        *("--iters", 30, "--learning-rate", 5e-4),
    )
    question, answer = next(iter(ANSWERS.items()))
    tuned = "--model", quantized, "--adapter-path", adapter
    assert answer in run("lm", "generate", *tuned, "--prompt", question, "--max-tokens", 1)
    run("merge", original, adapter, out, "--gguf")

    before, after = map(transformers.AutoModelForImageTextToText.from_pretrained, (original, out))
    (file,) = out.glob("*.gguf")
    exported = llama_cpp.Llama(str(file), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    for question, answer in chats:
        tokens = tokenizer.apply_chat_template([question], add_generation_prompt=True).input_ids
        with torch.no_grad():
            old, new = (m(torch.tensor([tokens])).logits[0, -1].numpy() for m in (before, after))
        exported.reset()
        exported.eval(tokens)
        got = exported.scores[len(tokens) - 1]
        taught = tokenizer.encode(answer["content"])[0]
        assert got.argmax() == new.argmax() == taught != old.argmax()
        assert np.linalg.norm(got - new) < 0.05 * np.linalg.norm(new - old)
