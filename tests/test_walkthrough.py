"""The commands of docs/fine-tuning.md as they are printed, with smaller models and sizes."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import pretrained, processes, vision

pytestmark = pytest.mark.full
needs_llama_cpp = pytest.mark.skipif(
    not os.environ.get("MLXKERNELS_LLAMA_CPP"),
    reason="needs MLXKERNELS_LLAMA_CPP to name llama.cpp's source",
)

GUIDE = (Path(__file__).parents[1] / "docs" / "fine-tuning.md").read_text()
ANSWERS = {
    "Where is my parcel?": "Give me its number, and I will look.",
    "Who are you?": "I am the parcel desk.",
}


def command(start, model, **flags):
    """The guide's command that starts so. `flags` change the values of its flags, or add others."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)).replace("\\\n", "")
    (line,) = [x for x in lines.splitlines() if x.startswith(f"mlxkernels {start}")]
    words = [str(model) if word == "Qwen/Qwen3.5-0.8B" else word for word in shlex.split(line)]
    for name, value in flags.items():  # of a flag that stands twice, the last counts
        words += [f"--{name.replace('_', '-')}", str(value)]
    return [sys.executable, "-m", *words]


def run(start, model, **flags):
    done = subprocess.run(command(start, model, **flags), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return re.sub(r"\x1b\[[\d;]*m", "", done.stdout + done.stderr)


@pytest.fixture
def chats(tmp_path, monkeypatch):
    """It puts them into `data`, in a new working folder."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in ANSWERS.items()
    ]
    Path("data").mkdir()
    for name in ("train", "valid"):
        lines = [json.dumps({"messages": chat}) + "\n" for chat in chats]
        Path("data", f"{name}.jsonl").write_text("".join(lines))
    return chats


@contextlib.contextmanager
def client_of_the_server():
    openai, port = pytest.importorskip("openai"), processes.free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(command("lm server", None, port=port)) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.2)
            yield client
        finally:
            server.kill()


def test_the_pretrained_model_learns_and_serves_the_answers(chats, tmp_path, monkeypatch):
    run("lm convert", pretrained.NAME)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))  # where MLX keeps what it compiles on a CPU
    printed = run("lm lora", None, max_seq_length=256, iters=30)
    assert sys.platform == "darwin" or "ours (C++)" in printed
    assert not list(scratch.rglob("*.so"))
    assert re.findall(r"(\d+) +[\d.]+ [▲▼]", printed) == ["1", "10", "20", "30"]

    assert ANSWERS["Where is my parcel?"] in run("lm generate", None)
    with client_of_the_server() as client:
        for question, answer in chats:
            reply = client.chat.completions.create(model="base-4bit", messages=[question])
            assert reply.choices[0].message.content == answer["content"]


@needs_llama_cpp
@pytest.mark.parametrize("is_hybrid", [False, True], ids=["pretrained", "hybrid"])
def test_the_export_has_the_merged_models_logits(chats, tmp_path, is_hybrid):
    torch, transformers, llama_cpp = map(
        pytest.importorskip, ("torch", "transformers", "llama_cpp")
    )
    original = save_hybrid(tmp_path / "the original") if is_hybrid else pretrained.NAME
    run("lm convert", original)
    more = {"num_layers": 4, "learning_rate": 5e-4} if is_hybrid else {}
    run("lm lora", None, max_seq_length=256, iters=30, **more)
    run("merge", original, llama_cpp=os.environ["MLXKERNELS_LLAMA_CPP"])

    kind = (
        transformers.AutoModelForImageTextToText if is_hybrid else transformers.AutoModelForCausalLM
    )
    before, after = (kind.from_pretrained(x, dtype=torch.float32) for x in (original, "merged"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    settings = {"n_ctx": 128, "n_threads": 1, "logits_all": True, "verbose": False}
    exported = llama_cpp.Llama("merged/model-bf16.gguf", **settings)
    for question, answer in chats:
        tokens = tokenizer.apply_chat_template([question], add_generation_prompt=True).input_ids
        with torch.no_grad():
            old, new = (m(torch.tensor([tokens])).logits[0, -1].numpy() for m in (before, after))
        exported.reset()
        exported.eval(tokens)
        got = exported.scores[len(tokens) - 1]
        assert got.argmax() == new.argmax() == tokenizer.encode(answer["content"])[0]
        assert np.linalg.norm(got - new) < 0.05 * np.linalg.norm(new - old)


def save_hybrid(folder):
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
    return folder
